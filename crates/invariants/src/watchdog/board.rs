//! A ring of records that one thread writes and another reads, with neither ever waiting.

use std::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
    fence,
};

const READ_ATTEMPTS: usize = 1000;

/// Holds the last `SLOTS - 1` records whole, even if the writer stops halfway through the next.
#[derive(Debug)]
pub(super) struct Board<const SLOTS: usize, const WORDS: usize> {
    published: AtomicU64,
    slots: [[AtomicU64; WORDS]; SLOTS],
}

impl<const SLOTS: usize, const WORDS: usize> Board<SLOTS, WORDS> {
    pub(super) fn new() -> Self {
        let slots = [const { [const { AtomicU64::new(0) }; WORDS] }; SLOTS];
        Self { published: AtomicU64::new(0), slots }
    }

    /// Only one thread may publish.
    #[inline]
    pub(super) fn publish(&self, write: impl FnOnce(&[AtomicU64; WORDS])) {
        let record = self.published.load(Relaxed);
        // A reader that sees any of the new words must also see that the old record's turn is over.
        fence(Release);
        write(&self.slots[record as usize % SLOTS]);
        self.published.store(record + 1, Release);
    }

    /// Copies of the records that were not overwritten meanwhile, oldest first. `copy` may be shown
    /// a mixture of two records, which is then left out.
    pub(super) fn read<T>(&self, copy: impl Fn(&[AtomicU64; WORDS]) -> T) -> Vec<T> {
        let oldest_whole = |published: u64| published.saturating_sub(SLOTS as u64 - 1);
        let mut records = Vec::with_capacity(SLOTS);
        // A scheduler that spins without progress may still be publishing.
        for _ in 0..READ_ATTEMPTS {
            let published = self.published.load(Acquire);
            let slots = (oldest_whole(published)..published)
                .map(|record| &self.slots[record as usize % SLOTS]);
            records.extend(slots.map(&copy));
            fence(Acquire);
            let overwritten = oldest_whole(self.published.load(Relaxed)) - oldest_whole(published);
            records.drain(..records.len().min(overwritten as usize));
            if !records.is_empty() || published == 0 {
                break;
            }
        }
        records
    }
}
