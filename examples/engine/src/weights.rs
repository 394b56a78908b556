//! Reads a checkpoint's safetensors files.

use std::{
    collections::{BTreeSet, HashMap},
    path::PathBuf,
};

use anyhow::{Context, Result};
use candle_core::{DType, Device, safetensors};
use candle_nn::VarBuilder;
use serde::Deserialize;

use crate::files::{Files, read_json};

#[derive(Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

/// The one file of weights, or the shards. They are downloaded if need be.
pub(crate) fn fetch(files: &Files) -> Result<Vec<PathBuf>> {
    if let Some(path) = files.find("model.safetensors")? {
        return Ok(vec![path]);
    }
    let index = files.find("model.safetensors.index.json")?;
    let index = index.with_context(|| format!("{} has no model.safetensors", files.name()))?;
    let shards: BTreeSet<_> = read_json::<Index>(&index)?.weight_map.into_values().collect();
    shards.iter().map(|shard| files.require(shard)).collect()
}

/// Tensors by name. Each becomes float32 when it is taken.
pub(crate) fn read(paths: &[PathBuf]) -> Result<VarBuilder<'static>> {
    let mut tensors = HashMap::new();
    for path in paths {
        let shard = safetensors::load(path, &Device::Cpu);
        tensors.extend(shard.with_context(|| format!("cannot read {}", path.display()))?);
    }
    Ok(VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu))
}
