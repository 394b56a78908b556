//! Loads and placements, from the files that engines write.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use batchloom_eplb::{Expert, Gpu, Load, MAX_LAYERS, MAX_SLOTS, Placement, Topology};

use super::array::{self, Array};
use crate::input;

/// Counts of `[layers][experts]`, or of `[passes][layers][experts]`, which are summed.
pub(super) fn load(path: &Path) -> Result<Load> {
    let counts = array::read(path, "logical_count")?;
    sum_passes(counts).with_context(|| format!("{} is not a valid load", input::name(path)))
}

fn sum_passes(Array { shape, mut values }: Array) -> Result<Load> {
    let (passes, layers, experts) = match shape[..] {
        [layers, experts] => (1, layers, experts),
        [passes, layers, experts] => (passes, layers, experts),
        _ => bail!("its shape is {shape:?}, not [layers, experts] or [passes, layers, experts]"),
    };
    ensure!(layers <= MAX_LAYERS, "{layers} layers are over the limit of {MAX_LAYERS}");
    ensure!(experts <= MAX_SLOTS, "{experts} experts are over the limit of {MAX_SLOTS}");
    let mut sums = vec![0.0; layers * experts];
    for pass in 0..passes {
        for (cell, (sum, count)) in sums.iter_mut().zip(&mut values).enumerate() {
            // Checked before summing, since a later pass could hide a negative count.
            if !(0.0..f64::INFINITY).contains(&count) {
                let pass = if shape.len() == 3 { format!("pass {pass}, ") } else { String::new() };
                let (layer, expert) = (cell / experts, cell % experts);
                let fault = if count.is_finite() { "negative" } else { "not finite" };
                bail!("{pass}layer {layer}, expert {expert}: the count {count} is {fault}");
            }
            *sum += count;
        }
    }
    Ok(Load::new(sums.chunks(experts))?)
}

/// The placement in a file, or the one that engines start with for the word `trivial`.
///
/// A GPU is dead in it if the file says so, with `-1` in all its slots, or if it is among `dead`.
pub(super) fn placement(
    path: &Path,
    load: &Load,
    topology: &Topology,
    dead: &[Gpu],
) -> Result<Placement> {
    let trivial =
        Placement::trivial(&topology.clone().with_dead([])?, load.layers(), load.experts())?;
    let (layer_ids, rows) = if path == "trivial" {
        (None, trivial.layers().iter().map(|map| map.slot_to_expert().to_vec()).collect())
    } else if array::has_extension(path, "npz") {
        let gpus: Vec<_> = array::read(path, "world_size")?.values.collect();
        ensure!(
            gpus == [topology.gpus() as f64],
            "{} has a world_size of {}, but --gpus is {}",
            input::name(path),
            gpus[0],
            topology.gpus()
        );
        (Some(array::read(path, "layer_ids")?), rows(path, "phys2log", topology)?)
    } else {
        (None, rows(path, "physical_to_logical_map", topology)?)
    };
    let assemble = || {
        let layers = layers_of(rows.len(), layer_ids, load)?;
        let is_empty = |&gpu: &Gpu| rows[0][topology.slots_of(gpu)].iter().all(Option::is_none);
        let empty = (0..topology.gpus() as u32).map(Gpu).filter(is_empty);
        let topology = topology.clone().with_dead(empty.chain(dead.iter().copied()))?;
        let filler = Placement::trivial(&topology, 1, load.experts())?;
        let mut all = vec![filler.layers()[0].slot_to_expert(); load.layers()];
        layers.into_iter().zip(&rows).for_each(|(layer, row)| all[layer] = row);
        anyhow::Ok(Placement::new(&topology, load.experts(), all.iter().map(|row| row.to_vec()))?)
    };
    assemble().with_context(|| format!("{} is not a valid placement", input::name(path)))
}

fn rows(path: &Path, key: &str, topology: &Topology) -> Result<Vec<Vec<Option<Expert>>>> {
    let (Array { shape, values }, name) = (array::read(path, key)?, input::name(path));
    let [count, slots] = shape[..] else {
        bail!("`{key}` in {name} has the shape {shape:?}, not [layers, slots]");
    };
    ensure!(count <= MAX_LAYERS, "{name} has {count} layers, over the limit of {MAX_LAYERS}");
    ensure!(
        slots == topology.slots(),
        "{name} has {slots} slots, but --slots is {}",
        topology.slots()
    );
    let mut rows = vec![Vec::with_capacity(slots); count];
    for (nth, id) in values.enumerate() {
        let (row, slot) = (nth / slots, nth % slots);
        let expert = (id != -1.0).then_some(Expert(id as u32));
        ensure!(
            expert.is_none_or(|expert| f64::from(expert.0) == id),
            "{name}, row {row}, slot {slot}: {id} is not an expert id"
        );
        rows[row].push(expert);
    }
    Ok(rows)
}

/// The layer of each row. A file may leave out layers without load.
fn layers_of(rows: usize, ids: Option<Array>, load: &Load) -> Result<Vec<usize>> {
    let (all, busy) = (load.layers(), load.busy_layers().collect::<Vec<_>>());
    let Some(ids) = ids else {
        ensure!(
            rows == all || rows == busy.len(),
            "it has {rows} rows, but the load has {all} layers, {} of them with counts",
            busy.len()
        );
        return Ok(if rows == all { (0..all).collect() } else { busy });
    };
    ensure!(ids.shape == [rows], "layer_ids has the shape {:?}, not [{rows}]", ids.shape);
    let mut layers = Vec::new();
    for id in ids.values {
        ensure!((0.0..all as f64).contains(&id), "the load has {all} layers, so no layer {id}");
        ensure!(!layers.contains(&(id as usize)), "layer {id} appears twice");
        layers.push(id as usize);
    }
    match busy.iter().find(|layer| !layers.contains(layer)) {
        Some(layer) => bail!("it lacks layer {layer}, which has counts"),
        None => Ok(layers),
    }
}
