//! Which leaf loses its pages first.

mod adaptive;

use std::{fmt, ops::Range, str::FromStr};

use batchloom_pool_alloc::{PageCount, PageSize};

use self::adaptive::Adaptive;
use crate::Token;

/// What the cache knows of a node. Times come from a logical clock, equal on every rank, that
/// advances by one for each operation and for each token inserted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    /// When its pages were inserted.
    pub created: u64,
    /// When a sequence last let go of it.
    pub last_used: u64,
    /// Requests served through it, the one that computed it included.
    pub hits: u32,
    /// The highest priority among those requests.
    pub priority: Option<i32>,
    /// What the policy's [`Learner`] last made of it, or zero.
    pub class: u8,
}

/// A place in the eviction order. The lowest goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(pub u64, pub u64);

/// Orders the leaves that have no lock.
pub trait EvictionPolicy: fmt::Debug + Send {
    /// Ranks a node when it becomes such a leaf, or changes while it is one.
    fn rank(&self, usage: &Usage) -> Rank;

    /// The part of the policy that learns from traffic, if there is one.
    fn learner(&mut self) -> Option<&mut dyn Learner> {
        None
    }
}

/// Sorts nodes into classes, and decides how much longer than others each class is kept.
pub trait Learner {
    /// Says that the cache must evict, and how much it holds.
    fn note_pressure(&mut self, held: PageCount, page: PageSize);

    /// Whether [`classify`](Self::classify) is worth calling yet.
    fn is_active(&self) -> bool;

    /// Sees the nodes that served a request, from the root down, and sets their classes.
    fn classify(&mut self, now: u64, path: &mut [Visit<'_>]);

    /// A match has ended inside a node, at token `rest.start` of its path, and left `rest` behind.
    /// Returns a class for that part, if it should not keep the node's.
    fn reclassify(&self, _rest: Range<usize>) -> Option<u8> {
        None
    }

    /// For each class, what is added to the first part of its nodes' ranks. The order of pages,
    /// windows and states follows a change at once. Classes past the end get nothing.
    fn graces(&self) -> &[u64];
}

/// One node of the path that served a request.
#[derive(Debug, Clone, Copy)]
pub struct Visit<'a> {
    /// The tokens of its pages.
    pub tokens: &'a [Token],
    /// A hash of the namespace and media that begin here, or zero if none do.
    pub context: u64,
    /// Requests served through it, this one included.
    pub hits: u32,
    /// Set by the learner.
    pub class: u8,
    /// The learner may ask for the tokens from this offset on to become a node of another class.
    pub tail: Option<(usize, u8)>,
}

/// The built-in policies. Ties go to the least recently used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
pub enum Eviction {
    /// Learns from reuse, also of prefixes that it has evicted, how long to keep which pages. It
    /// acts as `Lru` until that has proved worse.
    #[default]
    Adaptive,
    /// The least recently used goes first.
    Lru,
    /// The one with the fewest hits.
    Lfu,
    /// Those that were never reused go before those that were.
    Slru,
    /// The oldest.
    Fifo,
    /// The one whose requests had the lowest priority.
    Priority,
}

impl Eviction {
    /// Every built-in policy.
    pub const ALL: [Self; 6] =
        [Self::Adaptive, Self::Lru, Self::Lfu, Self::Slru, Self::Fifo, Self::Priority];

    /// The name that [`FromStr`] reads.
    pub fn name(self) -> &'static str {
        match self {
            Self::Adaptive => "adaptive",
            Self::Lru => "lru",
            Self::Lfu => "lfu",
            Self::Slru => "slru",
            Self::Fifo => "fifo",
            Self::Priority => "priority",
        }
    }

    /// The policy, ready for [`RadixCache::new`](crate::RadixCache::new).
    pub fn policy(self) -> Box<dyn EvictionPolicy> {
        Box::new(match self {
            Self::Adaptive => return Box::<Adaptive>::default(),
            Self::Lru => LeastFirst(|_| 0),
            Self::Lfu => LeastFirst(|usage| usage.hits.into()),
            Self::Slru => LeastFirst(|usage| (usage.hits >= 2).into()),
            Self::Fifo => LeastFirst(|usage| usage.created),
            Self::Priority => LeastFirst(|usage| {
                usage.priority.map_or(0, |priority| u64::from(priority.abs_diff(i32::MIN)) + 1)
            }),
        })
    }
}

/// Orders by one figure, then by recency.
#[derive(Debug)]
struct LeastFirst(fn(&Usage) -> u64);

impl EvictionPolicy for LeastFirst {
    fn rank(&self, usage: &Usage) -> Rank {
        Rank(self.0(usage), usage.last_used)
    }
}

impl fmt::Display for Eviction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The name of no built-in policy.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("unknown eviction policy {:?}; choose from {}", .0, Eviction::ALL.map(Eviction::name).join(", "))]
pub struct UnknownEviction(String);

impl FromStr for Eviction {
    type Err = UnknownEviction;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let known = Self::ALL.into_iter().find(|policy| policy.name() == name);
        known.ok_or_else(|| UnknownEviction(name.into()))
    }
}
