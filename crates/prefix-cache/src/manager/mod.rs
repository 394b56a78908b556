//! The sequence API: every hand-off between the pools, the cache and a sequence.

mod commit;
mod pins;
mod release;
mod reserve;

use batchloom_pool_alloc::{Deferred, Exhausted, PageCount, PageId, PerPool, PoolId, TokenCount};

pub use self::pins::PinError;
use self::{pins::Pins, release::Returned};
use crate::{
    Bundle, Event, Holder, Key, Layout, Listing, Namespace, Order, Pools, PrefixCache, Sequence,
    sequence,
};

/// Owns the pools and the cache, and moves pages between them and [`Sequence`]s.
///
/// A sequence's life is [`match_prefix`](Self::match_prefix); then for each step
/// [`reserve`](Self::reserve) and [`commit`](Self::commit) or [`advance`](Self::advance); then
/// [`release`](Self::release). A refused call changes nothing.
#[derive(Debug)]
pub struct KvManager {
    layout: Layout,
    pools: Pools,
    cache: Box<dyn PrefixCache>,
    deferred: Deferred<Returned>,
    pins: Pins,
    has_rows: bool,
    orders: Vec<Order>,
    swaps: Vec<Swap>,
}

/// A page that a sequence computed turned out to be cached already, and was replaced.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Swap {
    /// The entry of the sequence's row.
    pub entry: PageCount,
    /// The sequence's own page, now on its way back to the pool.
    pub old: PageId,
    /// The cached page.
    pub new: PageId,
}

/// Why a call on a sequence was refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SequenceError {
    /// Even evicting everything would not make room.
    #[error(transparent)]
    Exhausted(#[from] Exhausted),
    /// The sequence came from another manager.
    #[error("the sequence belongs to another manager")]
    Foreign,
    /// A commit must lie between what was committed and what was reserved.
    #[error("cannot commit {wanted} tokens: {committed} are committed and {reserved} reserved")]
    NotReserved {
        /// The length given.
        wanted: TokenCount,
        /// The sequence's committed length.
        committed: TokenCount,
        /// The sequence's reserved length.
        reserved: TokenCount,
    },
    /// The key lacks some of the tokens being committed.
    #[error("cannot commit {wanted} tokens with a key of {len}")]
    KeyTooShort {
        /// The length given.
        wanted: TokenCount,
        /// The key's length.
        len: TokenCount,
    },
    /// Going on from there would write to cached pages, or need a window or state that is gone.
    #[error("cannot truncate to {wanted} tokens: the sequence can go back to {least} at most")]
    TooShort {
        /// The length given.
        wanted: TokenCount,
        /// The least length possible.
        least: TokenCount,
    },
}

/// A sequence was released to a manager that it did not come from.
#[derive(Debug, thiserror::Error)]
#[error("{}", SequenceError::Foreign)]
pub struct ForeignSequence(
    /// The sequence, unchanged.
    pub Box<Sequence>,
);

impl KvManager {
    /// A manager with the layout of `cache`, which must be empty.
    pub fn new(pools: Pools, cache: Box<dyn PrefixCache>) -> Self {
        Self {
            layout: cache.layout(),
            has_rows: pools.rows.total().0 > 0,
            pools,
            cache,
            deferred: Deferred::new(),
            pins: Pins::default(),
            orders: Vec::new(),
            swaps: Vec::new(),
        }
    }

    /// The shape of a sequence's memory.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The pools, for their sizes and counts.
    pub fn pools(&self) -> &Pools {
        &self.pools
    }

    /// The cache, for its totals and its check.
    pub fn cache(&self) -> &dyn PrefixCache {
        &*self.cache
    }

    /// The hit that [`match_prefix`](Self::match_prefix) would give. Recency is left alone.
    pub fn probe(&self, key: Key<'_>) -> TokenCount {
        let limit = self.layout.hit_limit(TokenCount::of(key.tokens));
        self.layout.page.tokens_in(self.cache.probe(key, limit))
    }

    /// Starts a sequence on the longest cached prefix of `key` that leaves a token to compute.
    /// Audits name the sequence by `id`.
    pub fn match_prefix(&mut self, id: u64, key: Key<'_>) -> Sequence {
        self.match_within(id, key, TokenCount(u32::MAX))
    }

    /// [`match_prefix`](Self::match_prefix) with a hit of at most `limit` tokens, for a request
    /// that needs the later ones computed, say for their log-probabilities.
    pub fn match_within(&mut self, id: u64, key: Key<'_>, limit: TokenCount) -> Sequence {
        let prompt = TokenCount::of(key.tokens);
        let limit = self.layout.hit_limit(prompt).min(self.layout.page.whole_pages(limit));
        let prefix = self.cache.lock(key, limit);
        let hit = self.layout.page.tokens_in(prefix.pages());
        Sequence {
            id,
            manager: self.pools.full.identity(),
            prompt,
            committed: hit,
            reserved: hit,
            room: hit,
            first_step: None,
            priority: None,
            served: false,
            inserts: true,
            own: Bundle::default(),
            saves: Vec::new(),
            prefix,
        }
    }

    /// Hands `sequence` to the request `id`, whose prompt of `prompt` tokens continues it, as the
    /// next turn of a session does.
    pub fn resume(
        &self,
        sequence: &mut Sequence,
        id: u64,
        prompt: TokenCount,
    ) -> Result<(), SequenceError> {
        self.check_owner(sequence)?;
        (sequence.id, sequence.prompt) = (id, prompt);
        Ok(())
    }

    /// Makes one namespace, or all, unmatchable, even while sequences run on it. Those sequences go
    /// on, and nothing that they commit can be hit. Pins on it end.
    ///
    /// A salted namespace goes whatever its `salt_from`. An unsalted one takes along the salted
    /// pages that continue it.
    pub fn invalidate(&mut self, namespace: Option<&Namespace>) {
        self.cache.invalidate(namespace, &mut self.pools);
        self.unpin_namespace(namespace);
    }

    /// Starts recording [`Event`]s. The first ones list everything that is cached, so a second call
    /// lets a consumer that has lost some catch up. Returns `false` if the cache has no events.
    pub fn start_events(&mut self) -> bool {
        self.cache.start_events()
    }

    /// The events since the last call, oldest first. They pile up until they are taken.
    pub fn take_events(&mut self) -> Vec<Event> {
        self.cache.take_events()
    }

    /// The KV pages that releasing `sequence` would make free or evictable.
    pub fn reclaimable(&self, sequence: &Sequence) -> Result<PageCount, SequenceError> {
        self.check_owner(sequence)?;
        Ok(sequence.own.full.len() + self.cache.locked_alone(&sequence.prefix.path))
    }

    /// Ids that wait for a step in flight before they are free.
    #[inline]
    pub fn deferred(&self) -> PerPool {
        let mut counts = PerPool::default();
        self.deferred.iter().for_each(|returned| counts += returned.ids.counts());
        counts
    }

    /// Lists the free, the cached and the pinned ids, for an audit. Sequences list their own.
    pub fn list(&self, visit: &mut Listing<'_>) {
        for pool in PoolId::ALL {
            self.pools.allocator(pool).list_free(&mut |ids| {
                if !ids.is_empty() {
                    visit(pool, Holder::Free, ids);
                }
            });
        }
        self.cache.list(visit);
        self.pins.list(visit);
    }

    /// Lists the ids and locks that wait for a step in flight, under the sequences that had them.
    pub fn list_deferred(&self, visit: &mut Listing<'_>) {
        for returned in self.deferred.iter() {
            sequence::list(
                returned.sequence,
                returned.locks.iter().flatten(),
                &returned.ids,
                visit,
            );
        }
    }

    #[inline]
    fn check_owner(&self, sequence: &Sequence) -> Result<(), SequenceError> {
        (sequence.manager == self.pools.full.identity()).then_some(()).ok_or(SequenceError::Foreign)
    }

    /// Lets a test of a checker corrupt the pools and the cache.
    #[cfg(feature = "faults")]
    #[doc(hidden)]
    pub fn corrupt(&mut self) -> (&mut Pools, &mut dyn PrefixCache) {
        (&mut self.pools, &mut *self.cache)
    }
}
