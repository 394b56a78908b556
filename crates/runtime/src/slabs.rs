//! Where a unified pool's ids lie in memory.

use batchloom_pool_alloc::PoolId;

use crate::{Batch, Dimensions};

/// A worker's copy of the slabs behind one pool's ids, kept current by each batch's
/// [bindings](Batch::bindings). A [`PageTable`](crate::PageTable) has its own.
#[derive(Debug, Clone)]
pub struct SlabMap {
    pool: PoolId,
    total: u32,
    weight: usize,
    slabs: Vec<u32>,
}

impl SlabMap {
    /// The map of `pool`, in which no id has slabs yet.
    pub fn new(dimensions: &Dimensions, pool: PoolId) -> Self {
        let (total, weight) = (dimensions.pools[pool], dimensions.slab_weights[pool] as usize);
        Self { pool, total, weight, slabs: Vec::new() }
    }

    /// Applies the bindings of `batch`. Call it for every batch, in order.
    pub fn apply(&mut self, batch: &Batch) {
        for (_, id, slabs) in batch.bindings().filter(|it| it.0 == self.pool && it.1 <= self.total)
        {
            let first = id as usize * self.weight;
            self.slabs.resize(self.slabs.len().max(first + slabs.len()), 0);
            self.slabs[first..][..slabs.len()].copy_from_slice(slabs);
        }
    }

    /// The slab that has this `part` of `id`, or the padding slab 0 if there is none. In a pool
    /// with memory of its own, it is `id` itself.
    #[inline]
    pub fn slab(&self, id: u32, part: u32) -> u32 {
        if self.weight == 0 {
            return id;
        }
        let at = ((part as usize) < self.weight).then(|| id as usize * self.weight + part as usize);
        at.and_then(|at| self.slabs.get(at)).copied().unwrap_or(0)
    }
}
