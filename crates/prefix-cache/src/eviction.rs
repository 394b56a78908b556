//! Which leaf loses its pages first.

use std::{fmt, str::FromStr};

/// What the cache knows of a node. Times are ticks of a logical clock, equal on every rank.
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
}

/// A place in the eviction order. The lowest goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(pub u64, pub u64);

/// Orders the leaves that have no lock.
pub trait EvictionPolicy: fmt::Debug + Send {
    /// Ranks a node when it becomes such a leaf, or changes while it is one.
    fn rank(&self, usage: &Usage) -> Rank;
}

/// The built-in policies. Ties go to the least recently used.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
pub enum Eviction {
    /// The least recently used goes first.
    #[default]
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
    pub const ALL: [Self; 5] = [Self::Lru, Self::Lfu, Self::Slru, Self::Fifo, Self::Priority];

    /// The name that [`FromStr`] reads.
    pub fn name(self) -> &'static str {
        match self {
            Self::Lru => "lru",
            Self::Lfu => "lfu",
            Self::Slru => "slru",
            Self::Fifo => "fifo",
            Self::Priority => "priority",
        }
    }

    /// The policy, ready for [`RadixCache::new`](crate::RadixCache::new).
    pub fn policy(self) -> Box<dyn EvictionPolicy> {
        Box::new(self)
    }
}

impl EvictionPolicy for Eviction {
    fn rank(&self, usage: &Usage) -> Rank {
        let first = match self {
            Self::Lru => 0,
            Self::Lfu => usage.hits.into(),
            Self::Slru => (usage.hits >= 2).into(),
            Self::Fifo => usage.created,
            Self::Priority => usage.priority.map_or(0, |p| u64::from(p.abs_diff(i32::MIN)) + 1),
        };
        Rank(first, usage.last_used)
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
