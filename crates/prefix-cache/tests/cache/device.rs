//! Device memory in which each slot holds a stamp of everything that its value depends on.

use std::{
    collections::{BTreeSet, HashMap},
    ops::Range,
};

use batchloom_pool_alloc::{PageId, PoolId};
use batchloom_prefix_cache::{Holder, Layout, Order, SavedId, Sequence, View};

use crate::books::Books;

/// One sequence's share of a step, with the page table as it stood when the step was planned.
#[derive(Debug)]
pub(crate) struct Work {
    pub sequence: u64,
    pub positions: Range<usize>,
    /// The right stamp for each position.
    stamps: Vec<u64>,
    /// Each slot that the step reads or writes: its pool, its page and its position.
    slots: Vec<(PoolId, u32, usize)>,
    state: Option<u32>,
    row: Option<u32>,
    orders: Vec<Order>,
}

fn place(saved: SavedId) -> (PoolId, u32) {
    match saved {
        SavedId::Exact(slot) => (PoolId::State, slot.0),
        SavedId::Int8(slot) => (PoolId::Checkpoint, slot.0),
    }
}

impl Work {
    pub(crate) fn new(
        layout: &Layout,
        sequence: &Sequence,
        positions: Range<usize>,
        stamps: Vec<u64>,
        orders: Vec<Order>,
    ) -> Self {
        let page = layout.page.get() as usize;
        let mut slots = Vec::new();
        let mut add = |pool, view: View<'_>, from: usize| {
            let pages: Vec<PageId> = view.pages().collect();
            let entry = |at: usize| (at / page).checked_sub(view.first.as_usize());
            let private = view.first.as_usize() + view.shared.len();
            assert!(positions.start / page >= private, "the step would write to a cached page");
            slots.extend((from..positions.end).map(|at| {
                (pool, pages[entry(at).expect("a page inside the window is gone")].0, at)
            }));
        };
        add(PoolId::Full, sequence.view(), 0);
        if let Some(window) = layout.window {
            let from = positions.start.saturating_sub(window.get() as usize);
            add(PoolId::Window, sequence.window_view(), from);
        }
        let (state, row) = (sequence.state().map(|it| it.0), sequence.row().map(|it| it.0));
        assert_eq!(state.is_some(), layout.states.is_some());
        Self { sequence: sequence.id(), positions, stamps, slots, state, row, orders }
    }

    /// Panics if anything that the step touches could be handed to another sequence.
    pub(crate) fn assert_out_of_reach(&self, books: &Books) {
        let saved = self.orders.iter().filter_map(|order| match *order {
            Order::Zero => None,
            Order::Restore(saved) | Order::Save { to: saved, .. } => Some(place(saved)),
        });
        let ids = (self.slots.iter().map(|&(pool, id, _)| (pool, id)).chain(saved))
            .chain(self.state.map(|id| (PoolId::State, id)))
            .chain(self.row.map(|id| (PoolId::Row, id)));
        for (pool, id) in ids {
            let holder = books.holder(pool, id);
            let safe = holder == Holder::Sequence(self.sequence)
                || matches!(holder, Holder::Cache { locks: 1.., .. });
            assert!(safe, "{id} of the {pool} is with {holder:?} during {self:?}");
        }
    }

    fn state_after(&self, tokens: usize) -> u64 {
        tokens.checked_sub(1).map_or(0, |last| self.stamps[last])
    }
}

#[derive(Debug)]
pub(crate) struct Device {
    layout: Layout,
    /// By pool, id and offset in the page.
    memory: HashMap<(PoolId, u32, usize), u64>,
}

impl Device {
    pub(crate) fn new(layout: Layout) -> Self {
        Self { layout, memory: HashMap::new() }
    }

    /// Checks what the step reads, and does its writes. The state stops after `accepted` tokens.
    pub(crate) fn run(&mut self, work: &Work, accepted: usize) {
        for &(pool, id, at) in &work.slots {
            let slot = (pool, id, at % self.layout.page.get() as usize);
            if at < work.positions.start {
                assert_eq!(self.memory.get(&slot), Some(&work.stamps[at]), "{slot:?} in {work:?}");
            } else {
                self.memory.insert(slot, work.stamps[at]);
            }
        }
        let Some(own) = work.state.map(|id| (PoolId::State, id, 0)) else { return };
        let slot = |saved| (place(saved).0, place(saved).1, 0);
        for order in &work.orders {
            match *order {
                Order::Zero => self.memory.insert(own, 0),
                Order::Restore(from) => self.memory.insert(own, self.memory[&slot(from)]),
                Order::Save { at, to } => {
                    assert!(work.positions.contains(&(at.as_usize() - 1)), "{work:?}");
                    self.memory.insert(slot(to), work.state_after(at.as_usize()))
                }
            };
        }
        let before = self.memory.insert(own, work.state_after(accepted));
        assert_eq!(before, Some(work.state_after(work.positions.start)), "the state in {work:?}");
    }

    /// The last stamp of each page or state that the cache holds of `pool`. None is there twice.
    pub(crate) fn cached(&self, books: &Books, pool: PoolId) -> BTreeSet<u64> {
        let is_paged = matches!(pool, PoolId::Full | PoolId::Window);
        let last = if is_paged { self.layout.page.get() as usize - 1 } else { 0 };
        let stamps: BTreeSet<_> =
            books.cached(pool).map(|id| self.memory[&(pool, id, last)]).collect();
        assert_eq!(stamps.len(), books.cached(pool).count(), "duplicates among the {pool}");
        stamps
    }

    /// The longest prefix of at most `limit` pages that a sequence with `stamps` could go on from.
    pub(crate) fn best_hit(&self, books: &Books, stamps: &[u64], limit: usize) -> usize {
        let page = self.layout.page.get() as usize;
        let [full, window, states, checkpoints] =
            [PoolId::Full, PoolId::Window, PoolId::State, PoolId::Checkpoint]
                .map(|pool| self.cached(books, pool));
        let stamp = |index: usize| &stamps[(index + 1) * page - 1];
        let reach = self.layout.window.map_or(0, |tokens| tokens.get() as usize);
        let usable = |&pages: &usize| {
            let first = (pages * page).saturating_sub(reach) / page;
            let state = stamp(pages - 1);
            (0..pages).all(|index| full.contains(stamp(index)))
                && (first..pages).all(|index| window.contains(stamp(index)))
                && (self.layout.states.is_none()
                    || states.contains(state)
                    || checkpoints.contains(state))
        };
        (1..=limit).rfind(usable).unwrap_or(0) * page
    }
}
