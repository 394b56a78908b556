//! Counts the tokens that reach each slot, pass by pass.

use std::num::NonZeroUsize;

use crate::{Error, LayerMap, Load, Placement, load::mean};

/// An all-reduce over the expert-parallel ranks.
pub trait Collective {
    /// Replaces each value with its sum over the live ranks. All of them call this on the same pass.
    fn sum(&mut self, values: &mut [u64]) -> Result<(), Box<dyn std::error::Error + Send + Sync>>;
}

/// The [`Collective`] of a process that sees all the counts itself.
#[derive(Debug, Clone, Copy, Default)]
pub struct SingleRank;

impl Collective for SingleRank {
    fn sum(&mut self, _: &mut [u64]) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        Ok(())
    }
}

/// What all ranks counted since the last dump.
#[derive(Debug, Clone, PartialEq)]
pub struct Window {
    /// Picks per logical expert.
    pub load: Load,
    /// Mean over highest GPU count, averaged over each pass and layer that had any. It takes the
    /// buffer's latest passes: at most 1,000, and at most 2^21 counts of a GPU in a layer.
    pub utilisation: Option<f64>,
}

const UTILISATION_PASSES: usize = 1000;
/// Every rank sends these, so a large cluster samples fewer passes instead of sending more.
const UTILISATION_COUNTS: usize = 1 << 21;

/// The latest rows, in no useful order. It grows with use, and keeps its memory when cleared.
#[derive(Debug)]
struct Ring<T> {
    cells: Vec<T>,
    width: usize,
    most_rows: usize,
    next: usize,
}

impl<T: Clone + Default> Ring<T> {
    fn new(width: usize, most_rows: usize) -> Self {
        Self { cells: Vec::new(), width, most_rows, next: 0 }
    }

    /// The oldest row if the ring is full, and otherwise a new one.
    fn next_row(&mut self) -> &mut [T] {
        let (start, end) = (self.next * self.width, (self.next + 1) * self.width);
        self.next = (self.next + 1) % self.most_rows;
        if self.cells.len() < end {
            self.cells.resize(end, T::default());
        }
        &mut self.cells[start..end]
    }

    fn clear(&mut self) {
        self.cells.clear();
        self.next = 0;
    }
}

/// For each sampled pass, its count per layer and GPU, and a map that tells which GPUs were live.
#[derive(Debug)]
struct Samples {
    counts: Ring<u32>,
    maps: Ring<Option<LayerMap>>,
}

/// Sums a window of passes by expert. Each is credited through the placement that it ran under.
///
/// Only the open pass is kept by slot, so memory and the sum across ranks do not grow with the cluster.
#[derive(Debug)]
pub struct Recorder {
    placement: Placement,
    /// Per layer and slot.
    open: Vec<u32>,
    /// Per layer and expert, over the window.
    totals: Vec<u64>,
    /// If the window is bounded, each pass's part of the totals.
    passes: Option<Ring<u32>>,
    samples: Option<Samples>,
}

impl Recorder {
    /// Keeps the last `buffer_passes` passes, or all of them for `None`.
    pub fn new(placement: &Placement, buffer_passes: Option<NonZeroUsize>) -> Result<Self, Error> {
        let (layers, topology) = (placement.layers().len(), placement.topology());
        let (by_expert, by_gpu) = (layers * placement.experts(), layers * topology.gpus());
        let buffer = buffer_passes.map(NonZeroUsize::get);
        if let Some(buffer) = buffer.filter(|&buffer| buffer > (1 << 30) / by_expert) {
            return Err(Error::BufferTooLarge(buffer));
        }
        let sampled = (UTILISATION_COUNTS / by_gpu)
            .clamp(1, UTILISATION_PASSES)
            .min(buffer.unwrap_or(usize::MAX));
        Ok(Self {
            placement: placement.clone(),
            open: vec![0; layers * topology.slots()],
            totals: vec![0; by_expert],
            passes: buffer.map(|buffer| Ring::new(by_expert, buffer)),
            samples: Some(Samples {
                counts: Ring::new(by_gpu, sampled),
                maps: Ring::new(1, sampled),
            }),
        })
    }

    /// Saves the samples' time, memory and traffic, if nothing will read the utilisation.
    pub(crate) fn with_utilisation(self, wanted: bool) -> Self {
        Self { samples: self.samples.filter(|_| wanted), ..self }
    }

    /// The open pass's counts, `[layer][slot]`, for the engine to add to. They start at zero.
    #[inline]
    pub fn counts_mut(&mut self) -> &mut [u32] {
        &mut self.open
    }

    /// Adds one layer's count per slot to the open pass.
    pub fn record(&mut self, layer: usize, counts: &[u32]) -> Result<(), Error> {
        Error::check_index("layer", layer, self.placement.layers().len())?;
        Error::check_row(layer, "counts", counts.len(), self.placement.topology().slots())?;
        let sums = self.open[layer * counts.len()..].iter_mut();
        sums.zip(counts).for_each(|(sum, &count)| *sum = sum.saturating_add(count));
        Ok(())
    }

    /// Closes the open pass and opens the next.
    pub fn end_pass(&mut self) {
        let Self { placement, open, totals, .. } = self;
        if let Some(Samples { counts, maps }) = &mut self.samples {
            let gpus = open.chunks_exact(placement.topology().slots_per_gpu());
            for (sum, slots) in counts.next_row().iter_mut().zip(gpus) {
                *sum = slots.iter().fold(0, |sum, &count| sum.saturating_add(count));
            }
            maps.next_row()[0] = Some(placement.layers()[0].clone());
        }
        match &mut self.passes {
            None => fold(placement, open, totals, |total, count| total + u64::from(count)),
            Some(passes) => {
                let row = passes.next_row();
                for (total, dropped) in totals.iter_mut().zip(&mut *row) {
                    *total -= u64::from(std::mem::take(dropped));
                }
                fold(placement, open, row, u32::saturating_add);
                totals.iter_mut().zip(&*row).for_each(|(total, &count)| *total += u64::from(count));
            }
        }
        open.fill(0);
    }

    /// Credits the open pass, and later ones, through `placement`.
    pub fn set_placement(&mut self, placement: &Placement) -> Result<(), Error> {
        let old = &self.placement;
        Error::check_same("layers", placement.layers().len(), old.layers().len())?;
        Error::check_same("slots", placement.topology().slots(), old.topology().slots())?;
        Error::check_same("GPUs", placement.topology().gpus(), old.topology().gpus())?;
        Error::check_same("experts", placement.experts(), old.experts())?;
        self.placement = placement.clone();
        Ok(())
    }

    /// The placement in force.
    #[inline]
    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    /// Sums the finished passes over all ranks, and forgets them.
    pub fn dump(&mut self, ranks: &mut (impl Collective + ?Sized)) -> Result<Window, Error> {
        // One message carries the counts per expert, then those per pass, layer and GPU.
        let sampled = self.samples.iter().flat_map(|samples| &samples.counts.cells);
        let mut sums = self.totals.clone();
        sums.extend(sampled.map(|&count| u64::from(count)));
        ranks.sum(&mut sums).map_err(Error::Collective)?;

        let (per_expert, per_gpu) = sums.split_at(self.totals.len());
        let maps = self.samples.iter().flat_map(|samples| samples.maps.cells.iter().flatten());
        let maps = maps.flat_map(|map| std::iter::repeat_n(map, self.placement.layers().len()));
        let rows = per_gpu.chunks_exact(self.placement.topology().gpus());
        let utilisation = mean(rows.zip(maps).filter_map(|(counts, map)| {
            map.topology().balancedness(counts.iter().map(|&count| count as f64))
        }));
        let to_floats = |row: &[u64]| row.iter().map(|&count| count as f64).collect::<Vec<_>>();
        let load = Load::new(per_expert.chunks(self.placement.experts()).map(to_floats))?;

        self.totals.fill(0);
        self.passes.iter_mut().for_each(Ring::clear);
        if let Some(Samples { counts, maps }) = &mut self.samples {
            counts.clear();
            maps.clear();
        }
        Ok(Window { load, utilisation })
    }
}

/// Adds counts per layer and slot to `sums`, which is per layer and expert.
fn fold<T: Copy>(placement: &Placement, counts: &[u32], sums: &mut [T], add: impl Fn(T, u32) -> T) {
    let counts = counts.chunks_exact(placement.topology().slots());
    let rows = counts.zip(sums.chunks_exact_mut(placement.experts()));
    for (map, (counts, sums)) in placement.layers().iter().zip(rows) {
        for (expert, &count) in map.slot_to_expert().iter().zip(counts) {
            if let Some(expert) = expert {
                sums[expert.index()] = add(sums[expert.index()], count);
            }
        }
    }
}
