//! One buffer of equal slabs behind several pools, so that capacity follows demand.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{Allocator, FreeList, PerPool, PoolId};

/// A byte budget, cut into equal slabs `1..=total`, that several pools draw on.
///
/// Each id of such a pool is backed by a fixed number of slabs, its pool's weight, for as long as
/// it is held. The slabs of one id need not be adjacent (a worker gives each to a group of layers),
/// so nothing fragments and nothing is ever moved.
#[derive(Debug, Clone)]
pub struct Slabs {
    weights: PerPool,
    store: Arc<Mutex<Store>>,
}

#[derive(Debug)]
struct Store {
    free: FreeList,
    /// For each pool, the slabs of id `i` at `i * weight`.
    backing: [Vec<u32>; PoolId::ALL.len()],
    taken: Vec<u32>,
}

impl Store {
    fn backing(&self, pool: PoolId, weight: u32, id: u32) -> &[u32] {
        let start = id as usize * weight as usize;
        self.backing[pool as usize].get(start..start + weight as usize).unwrap_or_default()
    }
}

impl Slabs {
    /// `total` free slabs. A pool whose weight is zero has memory of its own.
    pub fn new(total: u32, weights: PerPool) -> Self {
        let store = Store { free: FreeList::new(total), backing: <_>::default(), taken: vec![] };
        Self { weights, store: Arc::new(Mutex::new(store)) }
    }

    /// Makes `ids`, which must all be free, draw on these slabs as the allocator of `pool`.
    pub fn back(&self, pool: PoolId, ids: Box<dyn Allocator>) -> Box<dyn Allocator> {
        if self.weights[pool] == 0 {
            ids
        } else {
            Box::new(Backed { slabs: self.clone(), pool, ids })
        }
    }

    /// Slabs behind one id of each pool.
    pub fn weights(&self) -> PerPool {
        self.weights
    }

    /// The slabs that this many ids of each pool take.
    pub fn cost(&self, ids: PerPool) -> u64 {
        ids.weighted(self.weights)
    }

    /// The highest slab.
    pub fn total(&self) -> u32 {
        self.store().free.total()
    }

    /// Slabs that back no id.
    pub fn available(&self) -> u32 {
        self.store().free.available()
    }

    /// Appends the slabs behind each of `ids`, which are held.
    pub fn append_backing(&self, pool: PoolId, ids: &[u32], slabs: &mut Vec<u32>) {
        let store = self.store();
        ids.iter().for_each(|&id| slabs.extend(store.backing(pool, self.weights[pool], id)));
    }

    /// Lists the free slabs, for an audit.
    pub fn list_free(&self, visit: &mut dyn FnMut(&[u32])) {
        self.store().free.list_free(visit);
    }

    /// Lets a test of a checker corrupt the free slabs.
    #[cfg(feature = "faults")]
    #[doc(hidden)]
    pub fn corrupt<T>(&self, change: impl FnOnce(&mut dyn Allocator) -> T) -> T {
        change(&mut self.store().free)
    }

    fn store(&self) -> MutexGuard<'_, Store> {
        self.store.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Debug)]
struct Backed {
    slabs: Slabs,
    pool: PoolId,
    ids: Box<dyn Allocator>,
}

impl Allocator for Backed {
    fn total(&self) -> u32 {
        self.ids.total()
    }

    fn available(&self) -> u32 {
        self.ids.available().min(self.slabs.available() / self.slabs.weights[self.pool])
    }

    fn unused(&self) -> u32 {
        self.ids.unused()
    }

    fn allocate(&mut self, count: u32, ids: &mut Vec<u32>) {
        let (weight, first) = (self.slabs.weights[self.pool], ids.len());
        self.ids.allocate(count, ids);
        let Store { free, backing, taken } = &mut *self.slabs.store();
        taken.clear();
        free.allocate(count * weight, taken);
        let (backing, weight) = (&mut backing[self.pool as usize], weight as usize);
        for (&id, slabs) in ids[first..].iter().zip(taken.chunks(weight)) {
            let start = id as usize * weight;
            backing.resize(backing.len().max(start + weight), 0);
            backing[start..start + weight].copy_from_slice(slabs);
        }
    }

    fn free(&mut self, ids: &[u32]) {
        self.ids.free(ids);
        let store = &mut *self.slabs.store();
        let mut returned = std::mem::take(&mut store.taken);
        returned.clear();
        let weight = self.slabs.weights[self.pool];
        ids.iter().for_each(|&id| returned.extend(store.backing(self.pool, weight, id)));
        store.free.free(&returned);
        store.taken = returned;
    }

    fn list_free(&self, visit: &mut dyn FnMut(&[u32])) {
        self.ids.list_free(visit);
    }
}
