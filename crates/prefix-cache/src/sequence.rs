//! Everything that one sequence holds, and read-only views of it.

use batchloom_pool_alloc::{PageCount, PageId, PerPool, PoolId, RowId, SlotId, Step, TokenCount};
use bytemuck::cast_slice;

use crate::{Bundle, Holder, Listing, Lock, Prefix, Saved};

/// One request's hold on the pools and the cache. Only its [`KvManager`](crate::KvManager) changes it.
///
/// Its pages are a locked, cached prefix followed by pages of its own.
#[derive(Debug)]
#[must_use = "pages and locks leak unless the sequence goes back through `KvManager::release`"]
pub struct Sequence {
    pub(crate) id: u64,
    pub(crate) manager: u64,
    pub(crate) prompt: TokenCount,
    pub(crate) committed: TokenCount,
    pub(crate) reserved: TokenCount,
    /// The tokens that fit in the pages held, which spares decoding a division.
    pub(crate) room: TokenCount,
    /// The first step that may use the sequence.
    pub(crate) first_step: Option<Step>,
    pub(crate) priority: Option<i32>,
    /// Whether it has computed anything, so that its use of the cache counts as a hit.
    pub(crate) served: bool,
    /// Whether the pages that it computes go to the cache.
    pub(crate) inserts: bool,
    pub(crate) own: Bundle,
    /// States saved for the cache and not yet offered to it, ascending.
    pub(crate) saves: Vec<(PageCount, Saved)>,
    pub(crate) prefix: Prefix,
}

/// One row of a page table: `shared`, then `private`, starting at entry `first`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct View<'a> {
    /// Entries before this have slid out of the window. It is zero for full attention.
    pub first: PageCount,
    /// Cached pages, which must not be written.
    pub shared: &'a [PageId],
    /// The sequence's own pages.
    pub private: &'a [PageId],
}

impl<'a> View<'a> {
    /// The pages in order.
    pub fn pages(&self) -> impl Iterator<Item = PageId> + use<'a> {
        self.shared.iter().chain(self.private).copied()
    }

    /// The entry after the last.
    #[inline]
    pub fn end(&self) -> PageCount {
        self.first + PageCount((self.shared.len() + self.private.len()) as u32)
    }
}

impl Sequence {
    /// The id given to [`match_prefix`](crate::KvManager::match_prefix).
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Positions whose KV has been computed. Right after matching, this is the hit.
    #[inline]
    pub fn committed(&self) -> TokenCount {
        self.committed
    }

    /// Positions that have a slot.
    #[inline]
    pub fn reserved(&self) -> TokenCount {
        self.reserved
    }

    /// Its page-table row, from the first reservation on, if the pools have rows.
    #[inline]
    pub fn row(&self) -> Option<RowId> {
        self.own.rows.ids().first().copied()
    }

    /// The slot of its running recurrent state, from the first reservation on.
    #[inline]
    pub fn state(&self) -> Option<SlotId> {
        self.own.states.ids().first().copied()
    }

    /// Its full-attention pages.
    #[inline]
    pub fn view(&self) -> View<'_> {
        let shared = cast_slice(&self.prefix.path.ids);
        View { first: PageCount(0), shared, private: self.own.full.ids() }
    }

    /// Its window pages. They end where [`view`](Self::view) does.
    #[inline]
    pub fn window_view(&self) -> View<'_> {
        let shared = self.prefix.window.as_ref().map_or(&[][..], |lock| cast_slice(&lock.ids));
        let view = View { first: PageCount(0), shared, private: self.own.window.ids() };
        View { first: self.pages().saturating_sub(view.end()), ..view }
    }

    /// How many full-attention pages it has, cached or its own.
    #[inline]
    pub fn pages(&self) -> PageCount {
        self.prefix.pages() + self.own.full.len()
    }

    /// Sets the priority that the `priority` eviction policy gives its pages. Higher stays longer.
    pub fn set_priority(&mut self, priority: Option<i32>) {
        self.priority = priority;
    }

    /// With `false`, the pages that it computes from now on stay its own and are freed at its end.
    /// It still hits what others have cached.
    pub fn set_inserts(&mut self, inserts: bool) {
        self.inserts = inserts;
    }

    /// What it holds alone, of each pool.
    #[inline]
    pub fn owned(&self) -> PerPool {
        let mut counts = self.own.counts();
        for (_, saved) in &self.saves {
            counts[saved.pool()] += 1;
        }
        counts
    }

    /// Lists what it borrows, then what it owns, for an audit.
    pub fn list(&self, visit: &mut Listing<'_>) {
        list(self.id, self.prefix.locks(), &self.own, visit);
        for (_, saved) in &self.saves {
            visit(saved.pool(), Holder::Sequence(self.id), saved.raw());
        }
    }

    /// Lets a test of a checker corrupt the sequence.
    #[cfg(feature = "faults")]
    #[doc(hidden)]
    pub fn corrupt(&mut self) -> (&mut Bundle, &mut Prefix, &mut TokenCount) {
        (&mut self.own, &mut self.prefix, &mut self.committed)
    }
}

pub(crate) fn list<'a>(
    id: u64,
    locks: impl Iterator<Item = &'a Lock>,
    own: &Bundle,
    visit: &mut Listing<'_>,
) {
    for lock in locks.filter(|lock| !lock.ids.is_empty()) {
        visit(lock.pool, Holder::Borrower(id), &lock.ids);
    }
    for pool in PoolId::ALL.into_iter().filter(|&pool| !own.raw(pool).is_empty()) {
        visit(pool, Holder::Sequence(id), own.raw(pool));
    }
}
