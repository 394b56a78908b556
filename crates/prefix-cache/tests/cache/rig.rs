//! Short ways to build a manager and to serve a prompt.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher},
    num::NonZeroU32,
};

use batchloom_pool_alloc::{PageCount, PageSize, Pool, RowCount, SlotCount, TokenCount};
use batchloom_prefix_cache::{
    Eviction, Key, KvManager, Layout, Pools, PrefixCache, RadixCache, Sequence, StateLayout,
};

/// Files every node in one bucket.
#[derive(Debug, Default)]
pub(crate) struct Constant;

impl Hasher for Constant {
    fn write(&mut self, _: &[u8]) {}

    fn finish(&self) -> u64 {
        7
    }
}

pub(crate) fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

pub(crate) fn radix(layout: Layout, eviction: Eviction, collide: bool) -> Box<dyn PrefixCache> {
    if collide {
        let hasher = BuildHasherDefault::<Constant>::new();
        Box::new(RadixCache::with_hasher(layout, eviction.policy(), hasher))
    } else {
        Box::new(RadixCache::new(layout, eviction.policy()))
    }
}

pub(crate) fn plain(page: u32) -> Layout {
    Layout::new(PageSize::new(page).unwrap())
}

pub(crate) fn states(prefill_pages: u32, decode_pages: u32, int8: bool) -> StateLayout {
    let [prefill_pages, decode_pages] =
        [prefill_pages, decode_pages].map(|pages| NonZeroU32::new(pages).unwrap());
    StateLayout { prefill_pages, decode_pages, int8 }
}

pub(crate) fn pools(full: u32, window: u32, states: u32, checkpoints: u32, rows: u32) -> Pools {
    let mut pools = Pools::new(PageCount(full));
    pools.window = Pool::new(PageCount(window));
    pools.states = Pool::new(SlotCount(states));
    pools.checkpoints = Pool::new(SlotCount(checkpoints));
    pools.rows = Pool::new(RowCount(rows));
    pools
}

/// An LRU cache on `pages` of each kind, with four rows and four of each slot.
pub(crate) fn manager(layout: Layout, pages: u32) -> KvManager {
    KvManager::new(pools(pages, pages, 4, 4, 4), radix(layout, Eviction::Lru, false))
}

pub(crate) fn tokens(parts: impl IntoIterator<Item = u32>) -> Vec<u32> {
    parts.into_iter().collect()
}

/// Matches `key` and computes the rest of it. Returns the hit too.
pub(crate) fn prefill(kv: &mut KvManager, id: u64, key: Key<'_>) -> (Sequence, u32) {
    let mut sequence = kv.match_prefix(id, key);
    let (hit, len) = (sequence.committed().0, TokenCount::of(key.tokens));
    kv.reserve(&mut sequence, len).unwrap();
    kv.commit(&mut sequence, key, len).unwrap();
    (sequence, hit)
}

/// Serves a prompt from start to end, and returns its hit.
pub(crate) fn serve(kv: &mut KvManager, key: Key<'_>) -> u32 {
    let (sequence, hit) = prefill(kv, u64::MAX, key);
    kv.release(sequence).unwrap();
    hit
}
