//! Placements as text, in the form of SGLang's layout logs.

use std::fmt;

use crate::Placement;

/// Displays the experts on each GPU, a line per layer. Dead GPUs hold `-1`.
#[derive(Debug, Clone, Copy)]
pub struct Layout<'a>(pub &'a Placement);

impl fmt::Display for Layout<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ((layers, slots), topology) = (shape(self.0), self.0.topology());
        write!(f, "physical_to_logical_map num_layers={layers} num_physical_experts={slots}")?;
        write!(f, " ep_size={}", topology.gpus())?;
        for (layer, map) in self.0.layers().iter().enumerate() {
            write!(f, "\nlayer={layer}:")?;
            for (gpu, held) in map.slot_to_expert().chunks(topology.slots_per_gpu()).enumerate() {
                let ids: Vec<_> = held
                    .iter()
                    .map(|held| held.map_or(-1, |e| i64::from(e.0)).to_string())
                    .collect();
                write!(f, " ep{gpu}=[{}]", ids.join(","))?;
            }
        }
        Ok(())
    }
}

/// Displays how many slots differ between an old and a new placement, by layer.
#[derive(Debug, Clone, Copy)]
pub struct LayoutDiff<'a>(pub &'a Placement, pub &'a Placement);

impl fmt::Display for LayoutDiff<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (old, new) = (shape(self.0), shape(self.1));
        if old != new {
            return write!(f, "shape_changed old_shape={old:?} new_shape={new:?}");
        }
        let changed: Vec<usize> = (self.0.layers().iter().zip(self.1.layers()))
            .map(|(old, new)| old.slot_to_expert().iter().zip(new.slot_to_expert()))
            .map(|slots| slots.filter(|(old, new)| old != new).count())
            .collect();
        let ((layers, slots), total) = (old, changed.iter().sum::<usize>());
        write!(f, "changed_physical_slots={total}/{}", layers * slots)?;
        if total == 0 {
            return write!(f, "\nchanged_layers=[]");
        }
        let mut changed = changed.iter().enumerate().filter(|(_, count)| **count > 0);
        changed.try_for_each(|(layer, count)| write!(f, "\nlayer={layer}: changed={count}/{slots}"))
    }
}

fn shape(placement: &Placement) -> (usize, usize) {
    (placement.layers().len(), placement.topology().slots())
}
