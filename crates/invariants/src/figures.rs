//! The counts that an engine reports on every step.

use std::fmt;

use smallvec::SmallVec;

/// One of an engine's pools. Each has its own ids, `1..=total`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
#[non_exhaustive]
pub enum PoolKind {
    /// KV pages of the full-attention layers.
    Full,
    /// KV pages of the sliding-window layers.
    Window,
    /// Slots for recurrent states.
    State,
    /// Slots for compressed copies of recurrent states.
    Checkpoint,
    /// Rows of the page table.
    Rows,
    /// The slabs of a byte budget that several pools share.
    Slabs,
}

impl PoolKind {
    /// Every kind, in the order of declaration.
    pub const ALL: [Self; 6] =
        [Self::Full, Self::Window, Self::State, Self::Checkpoint, Self::Rows, Self::Slabs];

    /// What one id of this pool is called: "page", "slot", "row" or "slab".
    pub fn unit(self) -> &'static str {
        match self {
            Self::Full | Self::Window => "page",
            Self::State | Self::Checkpoint => "slot",
            Self::Rows => "row",
            Self::Slabs => "slab",
        }
    }
}

impl fmt::Display for PoolKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Full => "full",
            Self::Window => "window",
            Self::State => "state",
            Self::Checkpoint => "checkpoint",
            Self::Rows => "rows",
            Self::Slabs => "slabs",
        })
    }
}

/// A pool's counters, in its own unit. The six terms must add up to `total`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct PoolFigures {
    /// Which pool this is.
    pub pool: PoolKind,
    /// The pool's ids are `1..=total`; 0 is reserved for padding.
    pub total: u32,
    /// On the free list.
    pub available: u32,
    /// Cached and unlocked.
    pub evictable: u32,
    /// Cached and locked.
    pub protected: u32,
    /// Held by sessions between turns.
    pub session_held: u32,
    /// Held by requests, outside the cache.
    pub uncached: u32,
    /// Freed, but waiting for a step in flight.
    pub deferred: u32,
}

/// The equation's terms, in the order of [`PoolFigures::terms`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Term {
    Available,
    Evictable,
    Protected,
    SessionHeld,
    Uncached,
    Deferred,
}

impl Term {
    pub(crate) const NAMES: [&str; 6] =
        ["available", "evictable", "protected", "session_held", "uncached", "deferred"];

    pub(crate) fn of_cached(locks: u32) -> Self {
        if locks == 0 { Self::Evictable } else { Self::Protected }
    }
}

impl PoolFigures {
    /// A pool of `total` ids with every term at zero.
    pub const fn new(pool: PoolKind, total: u32) -> Self {
        Self::from_terms(pool, total, [0; 6])
    }

    pub(crate) const fn from_terms(pool: PoolKind, total: u32, terms: [u32; 6]) -> Self {
        let [available, evictable, protected, session_held, uncached, deferred] = terms;
        Self { pool, total, available, evictable, protected, session_held, uncached, deferred }
    }

    #[inline]
    pub(crate) fn terms(&self) -> [u32; 6] {
        let Self { available, evictable, protected, session_held, uncached, deferred, .. } = *self;
        [available, evictable, protected, session_held, uncached, deferred]
    }

    #[inline]
    pub(crate) fn sum(&self) -> u64 {
        self.terms().into_iter().map(u64::from).sum()
    }

    /// What is neither free nor evictable.
    #[inline]
    pub fn used(&self) -> u32 {
        self.total.saturating_sub(self.available).saturating_sub(self.evictable)
    }

    /// [`used`](Self::used) as a fraction of the pool; 0 for an empty pool.
    #[inline]
    pub fn usage(&self) -> f64 {
        f64::from(self.used()) / f64::from(self.total.max(1))
    }

    /// Whether the pool equation holds.
    #[inline]
    pub fn balanced(&self) -> bool {
        self.sum() == u64::from(self.total)
    }
}

impl fmt::Display for PoolFigures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: total {}", self.pool, self.total)?;
        let mut terms = Term::NAMES.into_iter().zip(self.terms()).filter(|&(_, count)| count > 0);
        terms.try_for_each(|(name, count)| write!(f, ", {name} {count}"))
    }
}

/// The scheduler's figures at the end of one step.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct StepFigures {
    /// The step's number.
    pub step: u64,
    /// Requests that have been admitted and have not finished.
    pub running: u32,
    /// Requests in the queue.
    pub waiting: u32,
    /// Requests in this step's batch.
    pub batch_requests: u32,
    /// Tokens that this step computes.
    pub batch_tokens: u32,
    /// Each pool's counters.
    pub pools: SmallVec<[PoolFigures; 6]>,
}

impl StepFigures {
    /// `clone_from` that keeps this value's storage.
    #[inline]
    pub(crate) fn assign(&mut self, other: &Self) {
        self.step = other.step;
        self.running = other.running;
        self.waiting = other.waiting;
        self.batch_requests = other.batch_requests;
        self.batch_tokens = other.batch_tokens;
        if self.pools.len() == other.pools.len() {
            self.pools.copy_from_slice(&other.pools);
        } else {
            self.pools.clone_from(&other.pools);
        }
    }
}

impl fmt::Display for StepFigures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "step {}: running {}, waiting {}, batch requests {}, batch tokens {}",
            self.step, self.running, self.waiting, self.batch_requests, self.batch_tokens
        )?;
        self.pools.iter().try_for_each(|pool| write!(f, "; {pool}"))
    }
}
