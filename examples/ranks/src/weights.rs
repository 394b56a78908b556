//! One rank's expert weights, and how a transfer plan changes them.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use batchloom_runtime::eplb::{Expert, Gpu, LayerMap, Placement, Slot, Source, Transfers};

use crate::link;

/// Above MPI's limit for eager messages, so that a send waits for its receive.
const EXPERT_BYTES: usize = 16 << 10;

/// Stands in for reading the checkpoint.
fn load(layer: usize, expert: Expert) -> Vec<u8> {
    let seed = (layer as u64) << 48 | u64::from(expert.0) << 32;
    let word = |index: u64| (seed | index).wrapping_mul(0x9E37_79B9_7F4A_7C15).to_be_bytes();
    Vec::from_iter((0..EXPERT_BYTES as u64 / 8).map(word)).into_flattened()
}

#[derive(Debug)]
pub(crate) struct Weights {
    rank: Gpu,
    /// Each layer's map, and the bytes in this rank's slots.
    layers: Vec<(LayerMap, BTreeMap<Slot, Vec<u8>>)>,
    pub received_bytes: u64,
    pub reloads: u64,
}

/// The slots of `rank`, with their experts.
fn own_slots(map: &LayerMap, rank: Gpu) -> impl Iterator<Item = (Slot, Expert)> {
    let with_expert = |slot: usize| Some((Slot(slot as u32), map.slot_to_expert()[slot]?));
    map.topology().slots_of(rank).filter_map(with_expert)
}

impl Weights {
    pub(crate) fn load(placement: &Placement, rank: Gpu) -> Self {
        let layers = placement.layers().iter().enumerate().map(|(layer, map)| {
            let slots = own_slots(map, rank).map(|(slot, expert)| (slot, load(layer, expert)));
            (map.clone(), slots.collect())
        });
        Self { rank, layers: layers.collect(), received_bytes: 0, reloads: 0 }
    }

    pub(crate) fn holds(&self, layer: usize, slot: Slot, expert: Expert) -> bool {
        self.layers[layer].0.slot_to_expert()[slot.index()] == Some(expert)
    }

    /// Carries out this rank's part. `in_transit` may tamper with what it receives.
    pub(crate) fn apply(&mut self, layer: usize, plan: &Transfers, in_transit: impl Fn(&mut [u8])) {
        let (map, slots) = &mut self.layers[layer];
        let gpu = |slot| plan.target().topology().gpu_of(slot);
        let sends = plan.sends(self.rank).map(|it| (gpu(it.to), slots[&it.from].as_slice()));
        let mut receives: Vec<_> =
            plan.receives(self.rank).map(|it| (gpu(it.from), vec![0; EXPERT_BYTES])).collect();
        link::exchange(&Vec::from_iter(sends), &mut receives);

        // Everything is staged before any slot is written, because sources name the old contents.
        let mut staged = BTreeMap::new();
        for (message, (_, mut bytes)) in plan.receives(self.rank).zip(receives) {
            in_transit(&mut bytes);
            self.received_bytes += bytes.len() as u64;
            staged.insert(message.to, bytes);
        }
        for (slot, expert) in own_slots(plan.target(), self.rank) {
            let bytes = match plan.sources()[slot.index()] {
                Source::Keep | Source::Remote(_) => continue,
                Source::Local(from) => slots[&from].clone(),
                Source::Shared(first) => staged[&first].clone(),
                Source::Reload => {
                    self.reloads += 1;
                    load(layer, expert)
                }
            };
            staged.insert(slot, bytes);
        }
        slots.append(&mut staged);
        *map = plan.target().clone();
    }

    /// Compares every byte of every layer with the checkpoint.
    pub(crate) fn verify(&self) -> Result<()> {
        for (layer, (map, slots)) in self.layers.iter().enumerate() {
            for (slot, expert) in own_slots(map, self.rank) {
                let is_right = slots[&slot] == load(layer, expert);
                ensure!(is_right, "slot {} of layer {layer} has the wrong bytes", slot.0);
            }
        }
        Ok(())
    }
}
