//! Records what a completed step computed.

use batchloom_pool_alloc::{PageCount, PageId, TokenCount};

use super::{KvManager, SequenceError, Swap};
use crate::{Key, Offer, Sequence, pools::sure};

impl KvManager {
    /// Records that the first `len` tokens of `key` are computed, and lets other sequences match
    /// their whole pages. Call it only once the step has completed: after each prefill chunk, and
    /// before releasing.
    ///
    /// Returns the pages that were replaced by cached duplicates; the page table must follow. Read
    /// the [window view](Sequence::window_view) again too.
    pub fn commit(
        &mut self,
        sequence: &mut Sequence,
        key: Key<'_>,
        len: TokenCount,
    ) -> Result<&[Swap], SequenceError> {
        let known = TokenCount::of(key.tokens);
        if known < len {
            return Err(SequenceError::KeyTooShort { wanted: len, len: known });
        }
        self.mark_computed(sequence, len)?;
        self.swaps.clear();

        let keyed = len.min(known.saturating_sub(self.layout.key_len(PageCount(0))));
        let (start, end) = (sequence.prefix.pages(), self.layout.page.whole_pages(keyed));
        if end > start && sequence.inserts {
            let Sequence { prefix, own, saves, .. } = sequence;
            let offer = Offer { end, pages: &mut own.full, window: &mut own.window, states: saves };
            let surplus = self.cache.insert(prefix, key, offer);
            let pairs = surplus.full.ids().iter().zip(&prefix.path.ids[start.as_usize()..]);
            self.swaps.extend((start.0..).zip(pairs).map(|(entry, (&old, &new))| Swap {
                entry: PageCount(entry),
                old,
                new: PageId(new),
            }));
            if !surplus.counts().is_zero() {
                self.give_back(sequence, surplus);
            }
        }
        self.let_go(sequence);
        Ok(&self.swaps)
    }

    /// Records that the first `len` tokens are computed, and keeps their pages private. This is the
    /// cheap form of [`commit`](Self::commit), for decode steps.
    #[inline]
    pub fn advance(
        &mut self,
        sequence: &mut Sequence,
        len: TokenCount,
    ) -> Result<(), SequenceError> {
        self.mark_computed(sequence, len)?;
        if self.layout.is_hybrid() {
            self.let_go(sequence);
        }
        Ok(())
    }

    #[inline]
    fn mark_computed(&self, sequence: &mut Sequence, len: TokenCount) -> Result<(), SequenceError> {
        self.check_owner(sequence)?;
        let Sequence { committed, reserved, .. } = *sequence;
        if len < committed || len > reserved {
            return Err(SequenceError::NotReserved { wanted: len, committed, reserved });
        }
        sequence.served |= len > committed;
        sequence.committed = len;
        Ok(())
    }

    /// Returns what only completed steps needed. Any step in flight starts at the committed length
    /// or later, so it touches none of it.
    fn let_go(&mut self, sequence: &mut Sequence) {
        if let Some(copied) = sequence.prefix.state.take_if(|_| sequence.served) {
            self.cache.unlock(copied, &mut self.pools);
        }
        let computed = self.layout.page.whole_pages(sequence.committed);
        while sequence.saves.get(1).is_some_and(|&(newer, _)| newer <= computed) {
            self.pools.free_saved(sequence.saves.remove(0).1);
        }
        let Some(window) = self.layout.window_pages() else { return };
        // One whole window stays behind the last page boundary, so that a match can end there.
        let needed_from = computed.saturating_sub(window);
        if needed_from < sequence.prefix.pages() {
            return;
        }
        if let Some(passed) = sequence.prefix.window.take() {
            self.cache.unlock(passed, &mut self.pools);
        }
        let slid_out = needed_from.saturating_sub(sequence.window_view().first);
        if slid_out.0 > 0 {
            sure(self.pools.window.free_front(&mut sequence.own.window, slid_out));
        }
    }
}
