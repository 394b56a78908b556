//! Recurrent states saved for the cache, and the orders that move them.

use batchloom_pool_alloc::{Checkpoint, Held, PageCount, PoolId, SlotId, State, TokenCount};

use crate::{Layout, Lock};

/// One slot that holds a saved recurrent state.
#[derive(Debug)]
pub enum Saved {
    /// At full precision, in the pool that running sequences use.
    Exact(Held<State>),
    /// Quantised, in the checkpoint pool.
    Int8(Held<Checkpoint>),
}

/// Names a [`Saved`] state without owning it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum SavedId {
    /// A slot of the state pool.
    Exact(SlotId),
    /// A slot of the checkpoint pool.
    Int8(SlotId),
}

/// Work on a sequence's recurrent state that the worker must do in the step being reserved.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Order {
    /// Before the forward pass, zero the sequence's slot.
    Zero,
    /// Before the forward pass, copy or dequantise this state into the sequence's slot.
    Restore(SavedId),
    /// During the forward pass, copy or quantise the state after `at` tokens into `to`.
    Save {
        /// A position that the step reaches.
        at: TokenCount,
        /// Where the state goes.
        to: SavedId,
    },
}

impl Saved {
    /// The pool that the slot came from.
    pub fn pool(&self) -> PoolId {
        match self {
            Self::Exact(_) => PoolId::State,
            Self::Int8(_) => PoolId::Checkpoint,
        }
    }

    /// The slot, as a list of one for audits.
    pub fn raw(&self) -> &[u32] {
        match self {
            Self::Exact(slot) => slot.raw(),
            Self::Int8(slot) => slot.raw(),
        }
    }

    pub(crate) fn id(&self) -> SavedId {
        SavedId::new(self.pool(), self.raw())
    }
}

impl SavedId {
    fn new(pool: PoolId, slot: &[u32]) -> Self {
        let slot = SlotId(slot[0]);
        if pool == PoolId::Checkpoint { Self::Int8(slot) } else { Self::Exact(slot) }
    }

    pub(crate) fn locked_by(lock: &Lock) -> Self {
        Self::new(lock.pool, &lock.ids)
    }
}

/// The page boundaries, ascending, at which a step over `start..end` should save the state.
///
/// One is the last that the step passes. The other is `branch`, where this prompt left the cached
/// ones: the next prompt with that beginning is likely to leave there too.
pub(crate) fn save_points(
    layout: &Layout,
    (start, end): (TokenCount, TokenCount),
    prompt: TokenCount,
    branch: PageCount,
) -> impl Iterator<Item = PageCount> + use<> {
    let (passed, reached) = (layout.page.whole_pages(start), layout.page.whole_pages(end));
    let points = layout.states.map(|states| {
        let (last, stride) = if start < prompt {
            (reached.min(layout.hit_limit(prompt)).0, states.prefill_pages)
        } else {
            (reached.0, states.decode_pages)
        };
        let last = last - last % stride;
        let branch = branch.0 - branch.0 % states.prefill_pages;
        [if branch < last { branch } else { 0 }, last].map(PageCount)
    });
    points.into_iter().flatten().filter(move |&point| point > passed)
}
