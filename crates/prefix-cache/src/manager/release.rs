//! Gives memory back, once no step in flight could notice.

use std::mem;

use batchloom_pool_alloc::{PageCount, Step, TokenCount};

use super::{ForeignSequence, KvManager, SequenceError};
use crate::{Bundle, Lock, Sequence};

/// Ids and locks on their way back.
#[derive(Debug)]
pub(super) struct Returned {
    pub(super) sequence: u64,
    pub(super) ids: Bundle,
    pub(super) locks: [Option<Lock>; 4],
}

impl KvManager {
    /// Says that a step has been handed to the device. Until it [completes](Self::complete), what
    /// is given up by a sequence reserved before now stays out of reach.
    pub fn launch(&mut self) -> Step {
        self.deferred.launch()
    }

    /// Says that the oldest step in flight has completed, and frees what waited for it. Returns
    /// that step, if there was one.
    pub fn complete(&mut self) -> Option<Step> {
        let step = self.deferred.complete();
        while let Some(returned) = self.deferred.pop_ready() {
            self.settle(returned);
        }
        step
    }

    /// Whether anything waits for a step in flight.
    pub fn is_deferring(&self) -> bool {
        self.deferred.iter().next().is_some()
    }

    /// Forgets every position from `len` on, such as rejected draft tokens or a reservation whose
    /// step will not run, and returns the pages that this empties.
    pub fn truncate(
        &mut self,
        sequence: &mut Sequence,
        len: TokenCount,
    ) -> Result<(), SequenceError> {
        self.check_owner(sequence)?;
        let least = self.rollback_limit(sequence);
        if len < least {
            return Err(SequenceError::TooShort { wanted: len, least });
        }
        if len >= sequence.reserved {
            return Ok(());
        }
        (sequence.committed, sequence.reserved) = (sequence.committed.min(len), len);

        let page = self.layout.page;
        let extra = sequence.pages().saturating_sub(page.pages_for(len));
        let is_ahead = |&mut (at, _): &mut (PageCount, _)| page.tokens_in(at) > len;
        if extra.0 == 0 && !sequence.saves.last_mut().is_some_and(is_ahead) {
            return Ok(());
        }
        let own = &mut sequence.own;
        let mut ids = Bundle {
            full: own.full.split_off(own.full.len() - extra),
            window: own.window.split_off(own.window.len().saturating_sub(extra)),
            ..Bundle::default()
        };
        while let Some((_, saved)) = sequence.saves.pop_if(is_ahead) {
            ids.add_saved(saved);
        }
        sequence.room = page.tokens_in(sequence.pages());
        self.give_back(sequence, ids);
        Ok(())
    }

    /// The least length from which `sequence` could go on.
    fn rollback_limit(&self, sequence: &Sequence) -> TokenCount {
        if self.layout.states.is_some() {
            return sequence.committed;
        }
        let first = sequence.window_view().first;
        let window = self.layout.window_pages().filter(|_| first.0 > 0);
        let pages = window.map_or(PageCount(0), |window| first + window);
        self.layout.page.tokens_in(pages.max(sequence.prefix.pages())).min(sequence.committed)
    }

    /// Ends a sequence. What it has [committed](Self::commit) stays cached, and the rest is freed.
    pub fn release(&mut self, sequence: Sequence) -> Result<(), ForeignSequence> {
        if self.check_owner(&sequence).is_err() {
            return Err(ForeignSequence(Box::new(sequence)));
        }
        let Sequence { id, first_step, mut own, saves, prefix, .. } = sequence;
        if sequence.served {
            self.cache.record_use(&prefix.path, sequence.priority);
        }
        saves.into_iter().for_each(|(_, saved)| own.add_saved(saved));
        let locks = prefix.into_locks();
        self.settle_or_defer(first_step, Returned { sequence: id, ids: own, locks });
        Ok(())
    }

    pub(super) fn give_back(&mut self, from: &Sequence, ids: Bundle) {
        let returned = Returned { sequence: from.id, ids, locks: Default::default() };
        self.settle_or_defer(from.first_step, returned);
    }

    pub(super) fn give_back_window(&mut self, from: &mut Sequence) {
        let ids = Bundle { window: mem::take(&mut from.own.window), ..Bundle::default() };
        let locks = [from.prefix.window.take(), None, None, None];
        self.settle_or_defer(from.first_step, Returned { sequence: from.id, ids, locks });
    }

    fn settle_or_defer(&mut self, first_step: Option<Step>, returned: Returned) {
        if first_step.is_some_and(|step| self.deferred.must_wait(step)) {
            self.deferred.push(returned);
        } else {
            self.settle(returned);
        }
    }

    fn settle(&mut self, returned: Returned) {
        self.pools.free(returned.ids);
        self.unlock(returned.locks);
    }

    pub(super) fn unlock(&mut self, locks: [Option<Lock>; 4]) {
        for lock in locks.into_iter().flatten() {
            self.cache.unlock(lock, &mut self.pools);
        }
    }
}
