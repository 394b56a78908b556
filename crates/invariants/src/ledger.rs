//! How an engine tells the audit who holds what.

use std::fmt;

use crate::{PoolFigures, PoolKind, figures::Term};

/// Who holds a page, slot, row or lock.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "snake_case"))]
pub enum Owner {
    /// A request, queued or running.
    Request(u64),
    /// A session, between its turns.
    Session(u64),
    /// A node of the prefix cache.
    CacheNode(u64),
    /// This request has let go, but a step in flight could still notice.
    Deferred(u64),
    /// A pin, which keeps cached ids from eviction and so only borrows.
    Pin(u64),
}

impl Owner {
    /// Where the pool equation counts what this owner holds alone.
    pub(crate) fn term(self) -> Term {
        match self {
            Self::Request(_) | Self::Pin(_) => Term::Uncached,
            Self::Session(_) => Term::SessionHeld,
            Self::CacheNode(_) => Term::Evictable,
            Self::Deferred(_) => Term::Deferred,
        }
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Request(id) => write!(f, "request {id}"),
            Self::Session(id) => write!(f, "session {id}"),
            Self::CacheNode(id) => write!(f, "cache node {id}"),
            Self::Pin(id) => write!(f, "pin {id}"),
            Self::Deferred(id) => write!(f, "deferred free of request {id}"),
        }
    }
}

/// A row of the page table and its lengths, in tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RowUse {
    /// The row's id in [`PoolKind::Rows`].
    pub row: u32,
    /// Tokens whose KV has been written.
    pub committed: u32,
    /// Tokens that have a slot.
    pub allocated: u32,
    /// Tokens that the row can address.
    pub width: u32,
}

impl RowUse {
    pub(crate) fn lengths_in_order(&self) -> bool {
        self.committed <= self.allocated && self.allocated <= self.width
    }
}

/// Receives an engine's holdings.
///
/// Call [`pool`](Self::pool) once for each pool before naming its ids. The other calls come in any
/// order, and may be repeated with more ids.
pub trait Ledger {
    /// Declares a pool, with the counters that the engine keeps for it.
    fn pool(&mut self, figures: &PoolFigures);
    /// Ids on the free list.
    fn free(&mut self, pool: PoolKind, ids: &[u32]);
    /// Ids that `owner` holds alone. Rows are listed here too, in [`PoolKind::Rows`].
    fn owned(&mut self, pool: PoolKind, owner: Owner, ids: &[u32]);
    /// Ids that a node of the prefix cache holds, with the number of locks that protect them.
    fn cached(&mut self, pool: PoolKind, node: u64, locks: u32, ids: &[u32]);
    /// Cached ids that `owner` reads under one lock.
    fn borrowed(&mut self, pool: PoolKind, owner: Owner, ids: &[u32]);
    /// The table row that `owner` uses. It holds the owner's borrowed ids, then its owned ids.
    fn row(&mut self, owner: Owner, row: RowUse);
    /// The cache's own sanity check failed at `node`.
    fn broken_tree(&mut self, node: u64, what: &str);
}

/// An engine, or a saved state of one, that can be audited.
pub trait Holdings {
    /// Lists everything, from the structures themselves. Two calls in a row must list the same.
    fn list(&self, ledger: &mut dyn Ledger);

    /// Who held `id` last, if the engine keeps track. Asked only about lost or doubly freed ids.
    fn last_owner(&self, pool: PoolKind, id: u32) -> Option<Owner> {
        let _ = (pool, id);
        None
    }
}
