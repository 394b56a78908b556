#![doc = include_str!("../README.md")]

mod cache;
mod chunk;
mod event;
mod eviction;
mod hash;
mod key;
mod layout;
mod manager;
mod pools;
mod radix;
mod sequence;
mod states;

pub use cache::{BrokenTree, Holder, Listing, Lock, Offer, Prefix, PrefixCache, Totals};
pub use chunk::ChunkCache;
pub use event::Event;
pub use eviction::{Eviction, EvictionPolicy, Learner, Rank, UnknownEviction, Usage, Visit};
pub use key::{Key, MediaSpan, Namespace, Token};
pub use layout::{Layout, StateLayout};
pub use manager::{ForeignSequence, KvManager, PinError, SequenceError, Swap};
pub use pools::{Bundle, Pools};
pub use radix::RadixCache;
pub use sequence::{Sequence, View};
pub use states::{Order, Saved, SavedId};
