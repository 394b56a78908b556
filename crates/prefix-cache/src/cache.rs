//! The prefix cache trait. Engines call the [`KvManager`](crate::KvManager), which calls this.

use std::fmt;

use batchloom_pool_alloc::{Full, Held, PageCount, PerPool, PoolId, Window};

use crate::{Bundle, Event, Key, Layout, Namespace, Pools, Saved};

/// Keeps cached ids from eviction while a sequence reads them. It cannot be cloned, so it is
/// returned at most once.
#[derive(Debug)]
#[must_use = "the cache cannot evict these ids until the lock is returned"]
pub struct Lock {
    /// The pool of `ids`.
    pub pool: PoolId,
    /// The cache's own name for where the locked run ends.
    pub node: u32,
    /// The locked ids, in the order of the sequence.
    pub ids: Vec<u32>,
}

/// The cached beginning of a sequence, with one lock for each component.
#[derive(Debug)]
pub struct Prefix {
    /// Every KV page of the prefix.
    pub path: Lock,
    /// The window pages that end where the prefix does.
    pub window: Option<Lock>,
    /// The recurrent state at the end of the match, until it has been copied.
    pub state: Option<Lock>,
    /// Ties a key that is salted part of the way to its salt, for invalidation. It has no ids.
    pub salt: Option<Lock>,
    /// How far the tokens matched. A missing window or state can make the prefix shorter.
    pub branch: PageCount,
}

impl Prefix {
    /// No pages, and a lock on `node`.
    pub fn empty(node: u32) -> Self {
        let path = Lock { pool: PoolId::Full, node, ids: Vec::new() };
        Self { path, window: None, state: None, salt: None, branch: PageCount(0) }
    }

    /// Pages in the prefix.
    #[inline]
    pub fn pages(&self) -> PageCount {
        PageCount(self.path.ids.len() as u32)
    }

    /// The locks that have ids.
    pub(crate) fn locks(&self) -> impl Iterator<Item = &Lock> {
        let all = [&self.path].into_iter().chain(&self.window).chain(&self.state);
        all.filter(|lock| !lock.ids.is_empty())
    }

    /// In the order of unlocking. The path comes last: it keeps the nodes of the others alive.
    pub(crate) fn into_locks(self) -> [Option<Lock>; 4] {
        [self.state, self.window, self.salt, Some(self.path)]
    }
}

/// A sequence's own holdings, from which a cache takes the computed part.
#[derive(Debug)]
pub struct Offer<'a> {
    /// The sequence's pages are computed, and their tokens known, up to here.
    pub end: PageCount,
    /// Its KV pages, starting where its prefix ends.
    pub pages: &'a mut Held<Full>,
    /// Its window pages, ending where `pages` ends.
    pub window: &'a mut Held<Window>,
    /// States that it saved, each with the page boundary that it belongs to, ascending.
    pub states: &'a mut Vec<(PageCount, Saved)>,
}

/// What a cache holds of each pool.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    /// Ids without a lock.
    pub evictable: PerPool,
    /// Ids with a lock.
    pub protected: PerPool,
}

/// Who has a run of ids.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    /// The pool's allocator.
    Free,
    /// A node of the cache.
    Cache {
        /// The cache's name for the node.
        node: u32,
        /// The locks that cover these ids.
        locks: u32,
    },
    /// The sequence with this id, alone.
    Sequence(u64),
    /// The sequence with this id reads them under a lock; the cache has them.
    Borrower(u64),
    /// The pin with this id keeps them under a lock; the cache has them.
    Pin(u64),
}

/// Receives runs of ids, for an audit.
pub type Listing<'a> = dyn FnMut(PoolId, Holder, &[u32]) + 'a;

/// A cache's structure contradicts itself.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("cache node {node}: {what}")]
pub struct BrokenTree {
    /// Where the contradiction was seen.
    pub node: u32,
    /// What does not hold.
    pub what: &'static str,
}

/// Keeps computed pages so that later sequences can share them.
///
/// Equal calls must give equal results, or ranks will disagree.
pub trait PrefixCache: fmt::Debug + Send {
    /// The layout that the cache was built for.
    fn layout(&self) -> Layout;

    /// Whether the cache ever keeps a page. If not, nobody waits for a prefix or saves a state.
    fn shares(&self) -> bool {
        true
    }

    /// How many pages [`lock`](Self::lock) would return, without changing anything.
    fn probe(&self, key: Key<'_>, limit: PageCount) -> PageCount;

    /// Locks the longest usable prefix of `key`, of at most `limit` pages.
    fn lock(&mut self, key: Key<'_>, limit: PageCount) -> Prefix;

    /// Takes the offered pages up to `offer.end`, or none, and extends `prefix` over them.
    ///
    /// Returns what it took but already had. Duplicate KV pages are the first of those taken, and
    /// `prefix` then has the cached ones in their place.
    fn insert(&mut self, prefix: &mut Prefix, key: Key<'_>, offer: Offer<'_>) -> Bundle;

    /// Notes that a request of this priority was served from the locked pages.
    fn record_use(&mut self, _path: &Lock, _priority: Option<i32>) {}

    /// How many pages only this lock protects. Zero is a safe answer: it prevents preemptions.
    fn locked_alone(&self, _path: &Lock) -> PageCount {
        PageCount(0)
    }

    /// Takes back a lock, and frees whatever can no longer be hit.
    fn unlock(&mut self, lock: Lock, pools: &mut Pools);

    /// Frees at least `count` evictable ids of `pool`, or all if there are fewer.
    fn evict(&mut self, pool: PoolId, count: u32, pools: &mut Pools);

    /// Makes one namespace, or all, unmatchable. Locked pages are freed when they are unlocked, and
    /// nothing that a current prefix goes on to insert becomes matchable. A salted namespace goes
    /// whatever its `salt_from`, and an unsalted one takes along the salted pages that continue it.
    fn invalidate(&mut self, namespace: Option<&Namespace>, pools: &mut Pools);

    /// Starts recording events, with everything that is cached as the first. Returns `false` if the
    /// cache cannot report any.
    fn start_events(&mut self) -> bool {
        false
    }

    /// The events since the last call.
    fn take_events(&mut self) -> Vec<Event> {
        Vec::new()
    }

    /// The cache's counters, in constant time.
    fn totals(&self) -> Totals;

    /// Lists every id as [`Holder::Cache`], from the structure itself and not from counters.
    fn list(&self, visit: &mut Listing<'_>);

    /// Checks the cache's own structure.
    fn verify(&self) -> Result<(), BrokenTree> {
        Ok(())
    }

    /// Lets a test of a checker corrupt the counters.
    #[cfg(feature = "faults")]
    #[doc(hidden)]
    fn corrupt_totals(&mut self) -> Option<&mut Totals> {
        None
    }
}
