//! Counts the tokens that reach each slot, pass by pass.

use std::{collections::VecDeque, num::NonZeroUsize};

use crate::{Error, Load, Placement, load::mean};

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
    /// Mean over highest GPU count, averaged over each buffered pass and layer that had any.
    pub utilisation: Option<f64>,
}

/// Passes that an unbounded recorder keeps apart, for the utilisation.
const UNBOUNDED_RING: usize = 1000;

/// A ring of per-slot counts. Each pass is credited through the placement that it ran under.
#[derive(Debug)]
pub struct Recorder {
    layers: usize,
    slots: usize,
    /// The ring keeps `capacity` finished passes; pass `n` is row `n % (capacity + 1)`.
    capacity: usize,
    ring: Vec<u32>,
    /// The number of the open pass, and where its row starts.
    pass: usize,
    open: usize,
    /// Placements, each with the first pass that ran under it.
    eras: VecDeque<(usize, Placement)>,
    /// Per layer and expert, the counts that have left the ring of an unbounded recorder.
    overflow: Option<Vec<u64>>,
}

impl Recorder {
    /// Keeps the last `buffer_passes` passes, or all of them for `None`. The ring grows with use.
    pub fn new(placement: &Placement, buffer_passes: Option<NonZeroUsize>) -> Result<Self, Error> {
        let (layers, slots) = (placement.layers().len(), placement.topology().slots());
        let most = (1 << 30) / (layers * slots);
        let capacity = buffer_passes.map_or(UNBOUNDED_RING.min(most), NonZeroUsize::get);
        if capacity > most {
            return Err(Error::BufferTooLarge(capacity));
        }
        Ok(Self {
            layers,
            slots,
            capacity,
            ring: vec![0; layers * slots],
            pass: 0,
            open: 0,
            eras: [(0, placement.clone())].into(),
            overflow: buffer_passes.is_none().then(|| vec![0; layers * placement.experts()]),
        })
    }

    /// The open pass's counts, `[layer][slot]`, for the engine to add to. They start at zero.
    #[inline]
    pub fn counts_mut(&mut self) -> &mut [u32] {
        &mut self.ring[self.open..self.open + self.layers * self.slots]
    }

    /// Adds one layer's count per slot to the open pass.
    pub fn record(&mut self, layer: usize, counts: &[u32]) -> Result<(), Error> {
        Error::check_index("layer", layer, self.layers)?;
        Error::check_row(layer, "counts", counts.len(), self.slots)?;
        let sums = self.counts_mut()[layer * counts.len()..].iter_mut();
        sums.zip(counts).for_each(|(sum, &count)| *sum = sum.saturating_add(count));
        Ok(())
    }

    /// Closes the open pass and opens the next.
    pub fn end_pass(&mut self) {
        let cells = self.layers * self.slots;
        self.pass += 1;
        self.open = if self.open == self.capacity * cells { 0 } else { self.open + cells };
        if self.open == self.ring.len() {
            return self.ring.resize(self.open + cells, 0);
        }
        if let Some(dropped) = self.pass.checked_sub(self.capacity + 1) {
            while self.eras.get(1).is_some_and(|(first, _)| *first <= dropped) {
                self.eras.pop_front();
            }
            if let Some(overflow) = &mut self.overflow {
                let counts = self.ring[self.open..].iter().map(|&count| count.into());
                fold(&self.eras[0].1, counts, overflow);
            }
        }
        self.counts_mut().fill(0);
    }

    /// Credits the open pass, and later ones, through `placement`.
    pub fn set_placement(&mut self, placement: &Placement) -> Result<(), Error> {
        let old = self.placement();
        Error::check_same("layers", placement.layers().len(), self.layers)?;
        Error::check_same("slots", placement.topology().slots(), self.slots)?;
        Error::check_same("GPUs", placement.topology().gpus(), old.topology().gpus())?;
        Error::check_same("experts", placement.experts(), old.experts())?;
        self.eras.pop_back_if(|(first, _)| *first == self.pass);
        self.eras.push_back((self.pass, placement.clone()));
        Ok(())
    }

    /// The placement in force.
    #[inline]
    pub fn placement(&self) -> &Placement {
        &self.eras[self.eras.len() - 1].1
    }

    /// Sums the finished passes over all ranks, and forgets them.
    pub fn dump(&mut self, ranks: &mut (impl Collective + ?Sized)) -> Result<Window, Error> {
        self.take_window(ranks, true)
    }

    /// The utilisation takes a count per pass, layer and GPU from every rank, so it is optional.
    pub(crate) fn take_window(
        &mut self,
        ranks: &mut (impl Collective + ?Sized),
        with_utilisation: bool,
    ) -> Result<Window, Error> {
        let (experts, topology) = (self.placement().experts(), self.placement().topology());
        let (cells, width, gpus) =
            (self.layers * self.slots, topology.slots_per_gpu(), topology.gpus());
        let oldest = self.pass.saturating_sub(self.capacity);
        let ends = self.eras.iter().skip(1).map(|(first, _)| *first).chain([self.pass]);
        let eras: Vec<_> = (self.eras.iter().zip(ends))
            .map(|((first, placement), end)| (placement, oldest.max(*first)..end))
            .collect();

        // One message carries the counts per expert, then those per pass, layer and GPU.
        let mut sums = self.overflow.clone().unwrap_or_else(|| vec![0; self.layers * experts]);
        for (placement, passes) in eras.clone() {
            let mut per_slot = vec![0; cells];
            for pass in passes {
                let row = &self.ring[pass % (self.capacity + 1) * cells..][..cells];
                per_slot.iter_mut().zip(row).for_each(|(sum, &count)| *sum += u64::from(count));
                if with_utilisation {
                    let total = |gpu: &[u32]| gpu.iter().map(|&n| u64::from(n)).sum::<u64>();
                    sums.extend(row.chunks_exact(width).map(total));
                }
            }
            fold(placement, per_slot.into_iter(), &mut sums);
        }
        ranks.sum(&mut sums).map_err(Error::Collective)?;

        let (per_expert, per_gpu) = sums.split_at(self.layers * experts);
        let topologies = eras.into_iter().flat_map(|(placement, passes)| {
            std::iter::repeat_n(placement.topology(), passes.len() * self.layers)
        });
        let utilisation =
            mean(per_gpu.chunks_exact(gpus).zip(topologies).filter_map(|(counts, topology)| {
                topology.balancedness(counts.iter().map(|&count| count as f64))
            }));
        let to_floats = |row: &[u64]| row.iter().map(|&count| count as f64).collect::<Vec<_>>();
        let load = Load::new(per_expert.chunks(experts).map(to_floats))?;

        self.ring.copy_within(self.open..self.open + cells, 0);
        (self.pass, self.open) = (0, 0);
        self.eras.drain(..self.eras.len() - 1);
        self.eras[0].0 = 0;
        self.overflow.iter_mut().for_each(|overflow| overflow.fill(0));
        Ok(Window { load, utilisation })
    }
}

/// Adds counts per layer and slot to `sums`, which is per layer and expert.
fn fold(placement: &Placement, mut counts: impl Iterator<Item = u64>, sums: &mut [u64]) {
    for (map, sums) in placement.layers().iter().zip(sums.chunks_mut(placement.experts())) {
        for (expert, count) in map.slot_to_expert().iter().zip(&mut counts) {
            if let Some(expert) = expert {
                sums[expert.index()] += count;
            }
        }
    }
}
