//! One pool of each kind, and holdings that span them.

use std::fmt::Debug;

use batchloom_pool_alloc::{
    Allocator, Checkpoint, Full, Held, PageCount, PerPool, Pool, PoolId, Row, RowCount, Slabs,
    SlotCount, State, Window,
};

use crate::Saved;

/// The pools behind a [`KvManager`](crate::KvManager). Those that a model does not use are empty.
#[derive(Debug)]
pub struct Pools {
    /// KV pages of the full-attention layers.
    pub full: Pool<Full>,
    /// KV pages of the sliding-window layers.
    pub window: Pool<Window>,
    /// Recurrent states.
    pub states: Pool<State>,
    /// Cached recurrent states in int8.
    pub checkpoints: Pool<Checkpoint>,
    /// Page-table rows. Leave it empty if the engine assigns its own.
    pub rows: Pool<Row>,
    /// The byte budget that [backs](Slabs::back) several of these pools, if they share one.
    pub slabs: Option<Slabs>,
}

/// Ids from any of the [`Pools`].
#[derive(Debug, Default)]
#[must_use = "ids leak unless they go back to their pools"]
pub struct Bundle {
    /// KV pages.
    pub full: Held<Full>,
    /// Window pages.
    pub window: Held<Window>,
    /// State slots.
    pub states: Held<State>,
    /// Checkpoint slots.
    pub checkpoints: Held<Checkpoint>,
    /// Rows.
    pub rows: Held<Row>,
}

/// Unwraps a step that fails only for a foreign handle or an empty pool. The manager refuses
/// foreign sequences and counts before it takes, so a failure is a bug, after which one user might
/// be served another's KV.
#[inline]
#[track_caller]
pub(crate) fn sure<T, E: Debug>(result: Result<T, E>) -> T {
    result.expect("the manager checks ownership and room first")
}

impl Pools {
    /// `pages` of full attention, and nothing else.
    pub fn new(pages: PageCount) -> Self {
        Self {
            full: Pool::new(pages),
            window: Pool::new(PageCount(0)),
            states: Pool::new(SlotCount(0)),
            checkpoints: Pool::new(SlotCount(0)),
            rows: Pool::new(RowCount(0)),
            slabs: None,
        }
    }

    /// One pool's allocator, for its counts and its free ids.
    #[inline]
    pub fn allocator(&self, pool: PoolId) -> &dyn Allocator {
        match pool {
            PoolId::Full => self.full.allocator(),
            PoolId::Window => self.window.allocator(),
            PoolId::State => self.states.allocator(),
            PoolId::Checkpoint => self.checkpoints.allocator(),
            PoolId::Row => self.rows.allocator(),
        }
    }

    /// Returns ids that came from these pools.
    pub(crate) fn free(&mut self, bundle: Bundle) {
        sure(self.full.free(bundle.full));
        sure(self.window.free(bundle.window));
        sure(self.states.free(bundle.states));
        sure(self.checkpoints.free(bundle.checkpoints));
        sure(self.rows.free(bundle.rows));
    }

    pub(crate) fn free_saved(&mut self, saved: Saved) {
        match saved {
            Saved::Exact(slot) => sure(self.states.free(slot)),
            Saved::Int8(slot) => sure(self.checkpoints.free(slot)),
        }
    }
}

impl Bundle {
    /// The ids held from one pool.
    #[inline]
    pub fn raw(&self, pool: PoolId) -> &[u32] {
        match pool {
            PoolId::Full => self.full.raw(),
            PoolId::Window => self.window.raw(),
            PoolId::State => self.states.raw(),
            PoolId::Checkpoint => self.checkpoints.raw(),
            PoolId::Row => self.rows.raw(),
        }
    }

    /// How many ids are held from each pool.
    #[inline]
    pub fn counts(&self) -> PerPool {
        PerPool::from_fn(|pool| self.raw(pool).len() as u32)
    }

    pub(crate) fn add_saved(&mut self, saved: Saved) {
        match saved {
            Saved::Exact(slot) => sure(self.states.append(slot)),
            Saved::Int8(slot) => sure(self.checkpoints.append(slot)),
        }
    }
}
