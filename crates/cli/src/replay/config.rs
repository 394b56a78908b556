//! Reads `--config`: the runtime's settings, and beside them the simulated model and device.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use batchloom_runtime::{
    DeviceMemory, ModelShape, Settings,
    sim::{CostModel, SimOptions},
};
use serde::{Deserialize, de::DeserializeOwned};
use toml::{Table, Value};

use crate::{device::DeviceChoice, input, size};

const MAX_FILE_MIB: u64 = 1;
/// Keys that may be written as on the command line, such as `"4M"`.
const SIZES: [&str; 7] =
    ["page_size", "capacity", "context_len", "chunk", "prefill_tokens", "window", "state_slots"];

#[derive(Debug, Default)]
pub(super) struct Config {
    pub settings: Settings,
    pub worker: SimOptions,
    pub device: DeviceChoice,
}

/// The keys that are no setting of the runtime's.
#[derive(Debug, Deserialize)]
struct Simulation {
    #[serde(default)]
    device: DeviceChoice,
    #[serde(default)]
    cost: CostModel,
    model: Option<ModelShape>,
    memory: Option<Memory>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Memory {
    device_gib: f64,
    #[serde(default)]
    weights_gib: f64,
}

impl Config {
    pub(super) fn read(path: &Path) -> Result<Self> {
        Self::parse(&input::read_text(path, MAX_FILE_MIB)?)
            .with_context(|| input::name(path).into_owned())
    }

    fn parse(text: &str) -> Result<Self> {
        let mut table: Table = text.parse()?;
        table.iter_mut().for_each(|(_, value)| whole_floats_to_integers(value));
        for key in SIZES {
            if let Some(Value::String(text)) = table.get(key) {
                let tokens =
                    size::parse_u32(text).map_err(|problem| anyhow!("{key}: {problem}"))?;
                table[key] = tokens.into();
            }
        }
        let own = ["device", "cost", "model", "memory"].map(|key| table.remove_entry(key));
        let Simulation { device, cost, model, memory } =
            typed(own.into_iter().flatten().collect())?;
        let sizing = match (model, memory) {
            (Some(shape), Some(memory)) => Some((shape, memory.in_bytes()?)),
            (None, None) => None,
            _ => bail!("[model] and [memory] size the pools together, but only one is given"),
        };
        let worker = SimOptions { cost, sizing, ..SimOptions::default() };
        Ok(Self { settings: typed(table)?, worker, device })
    }
}

impl Memory {
    fn in_bytes(&self) -> Result<DeviceMemory> {
        let Self { device_gib, weights_gib } = *self;
        ensure!(
            device_gib > 0.0 && device_gib <= 1e6,
            "memory.device_gib must be above 0 and at most 1e6"
        );
        ensure!(
            (0.0..=device_gib).contains(&weights_gib),
            "memory.weights_gib must be from 0 to device_gib"
        );
        let [total, free_after_load] =
            [device_gib, device_gib - weights_gib].map(|gib| (gib * f64::from(1 << 30)) as u64);
        Ok(DeviceMemory { total, free_before_load: total, free_after_load, process_usage: None })
    }
}

fn typed<T: DeserializeOwned>(table: Table) -> Result<T> {
    serde_path_to_error::deserialize(table)
        .map_err(|error| anyhow!("{}: {}", error.path(), error.inner().message()))
}

/// Scripts write `64.0` for 64. Fields that take fractions take integers too.
fn whole_floats_to_integers(value: &mut Value) {
    match value {
        Value::Float(number) if *number == (*number as i64) as f64 => {
            *value = Value::Integer(*number as i64)
        }
        Value::Array(values) => values.iter_mut().for_each(whole_floats_to_integers),
        Value::Table(table) => {
            table.iter_mut().for_each(|(_, value)| whole_floats_to_integers(value))
        }
        _ => {}
    }
}
