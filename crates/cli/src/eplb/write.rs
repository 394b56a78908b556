//! Placements, as the files that engines start from.

use std::{
    io::{Cursor, Write},
    path::Path,
};

use anyhow::{Result, ensure};
use batchloom_eplb::{LayerMap, Load, Placement, Topology};
use npyz::{WriteOptions, WriterBuilder};
use tracing::warn;
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

use super::array::has_extension;
use crate::output;

/// The engine that a file is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Engine {
    Sglang,
    Vllm,
}

impl Engine {
    pub(super) fn of(path: &Path, topology: &Topology) -> Result<Self> {
        ensure!(
            path != "-" && !has_extension(path, "pt") && !has_extension(path, "gz"),
            "--out takes a .json file for SGLang or an .npz file for vLLM"
        );
        let engine = if has_extension(path, "npz") { Self::Vllm } else { Self::Sglang };
        ensure!(
            engine == Self::Sglang || !topology.has_dead(),
            "vLLM's .npz cannot describe a dead GPU; write a .json file"
        );
        if engine == Self::Sglang && path.extension().is_none_or(|extension| extension != "json") {
            warn!("SGLang reads {} only once its name ends in .json", path.display());
        }
        Ok(engine)
    }

    pub(super) fn write(self, path: &Path, placement: &Placement, load: &Load) -> Result<()> {
        output::write_file(path, |file| match self {
            Self::Sglang => write_json(file, placement),
            Self::Vllm => write_npz(file, placement, load),
        })
    }

    /// The server flags that put the file to use. No server starts with a dead GPU.
    pub(super) fn flags(self, path: &Path, placement: &Placement) -> Option<String> {
        let redundant = placement.topology().slots() - placement.experts();
        let name = path.to_string_lossy();
        let words = match self {
            Self::Sglang => format!(
                "--init-expert-location {} --ep-num-redundant-experts {redundant} \
                 --ep-dispatch-algorithm dynamic",
                shlex::try_quote(&name).ok()?
            ),
            Self::Vllm => {
                let config = serde_json::json!({"initial_placement": name, "rebalance": false});
                let config = config.to_string();
                let config = shlex::try_quote(&config).ok()?;
                format!("--enable-expert-parallel --enable-eplb --eplb-config {config}")
            }
        };
        (!placement.topology().has_dead()).then_some(words)
    }
}

fn ids(map: &LayerMap) -> impl Iterator<Item = i64> + '_ {
    map.slot_to_expert().iter().map(|held| held.map_or(-1, |expert| expert.0.into()))
}

/// SGLang wants the rows of dense layers too, and fails on any other key.
fn write_json(file: &mut dyn Write, placement: &Placement) -> Result<()> {
    let mut lead = "{\"physical_to_logical_map\": [\n";
    for map in placement.layers() {
        file.write_all(std::mem::replace(&mut lead, ",\n").as_bytes())?;
        file.write_all(&serde_json::to_vec(&ids(map).collect::<Vec<_>>())?)?;
    }
    Ok(file.write_all(b"\n]}\n")?)
}

/// vLLM wants the MoE layers alone, which are known by their load.
fn write_npz(file: &mut dyn Write, placement: &Placement, load: &Load) -> Result<()> {
    let mut layers: Vec<_> = load.busy_layers().collect();
    if layers.is_empty() {
        layers.extend(0..load.layers());
    }
    let (topology, count) = (placement.topology(), layers.len() as u64);
    let rows = layers.iter().flat_map(|&layer| ids(&placement.layers()[layer]));
    let arrays: [(_, &[u64], Vec<i64>); 3] = [
        ("phys2log.npy", &[count, topology.slots() as u64], rows.collect()),
        ("layer_ids.npy", &[count], layers.iter().map(|&layer| layer as i64).collect()),
        ("world_size.npy", &[], vec![topology.gpus() as i64]),
    ];
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, shape, values) in arrays {
        let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        archive.start_file(name, stored)?;
        let options = WriteOptions::new().default_dtype().shape(shape);
        let mut array = options.writer(&mut archive).begin_nd()?;
        array.extend(values)?;
        array.finish()?;
    }
    Ok(file.write_all(archive.finish()?.get_ref())?)
}
