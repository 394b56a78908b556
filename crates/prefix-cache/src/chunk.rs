//! The cache of an engine that does not cache.

use batchloom_pool_alloc::{PageCount, PoolId};

use crate::{
    Bundle, Key, Layout, Listing, Lock, Namespace, Offer, Pools, Prefix, PrefixCache, Totals,
};

/// Shares nothing. A sequence keeps its pages from one chunk to the next, and frees them at its end.
#[derive(Debug, Clone, Copy)]
pub struct ChunkCache {
    layout: Layout,
}

impl ChunkCache {
    /// A cache that never hits.
    pub fn new(layout: Layout) -> Self {
        Self { layout }
    }
}

impl PrefixCache for ChunkCache {
    fn layout(&self) -> Layout {
        self.layout
    }

    fn shares(&self) -> bool {
        false
    }

    fn probe(&self, _: Key<'_>, _: PageCount) -> PageCount {
        PageCount(0)
    }

    fn lock(&mut self, _: Key<'_>, _: PageCount) -> Prefix {
        Prefix::empty(0)
    }

    fn insert(&mut self, _: &mut Prefix, _: Key<'_>, _: Offer<'_>) -> Bundle {
        Bundle::default()
    }

    fn unlock(&mut self, _: Lock, _: &mut Pools) {}

    fn evict(&mut self, _: PoolId, _: u32, _: &mut Pools) {}

    fn invalidate(&mut self, _: Option<&Namespace>, _: &mut Pools) {}

    /// There is never anything to report.
    fn start_events(&mut self) -> bool {
        true
    }

    fn totals(&self) -> Totals {
        Totals::default()
    }

    fn list(&self, _: &mut Listing<'_>) {}
}
