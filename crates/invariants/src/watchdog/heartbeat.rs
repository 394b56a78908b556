//! The scheduler's end of the watchdog. Nothing here reads a clock, locks or allocates.

use std::sync::{
    Arc,
    atomic::{
        AtomicU8, AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use super::{Dump, board::Board};
use crate::{PoolFigures, PoolKind, StepFigures};

const INITIALISING: u8 = 0;
const WORKING: u8 = 1;
const IDLE: u8 = 2;

/// Few enough that the ring stays in the scheduler's first-level cache.
const STEP_SLOTS: usize = 16;
const HEADER_WORDS: usize = 4;
const POOL_WORDS: usize = 4;
const STEP_WORDS: usize = HEADER_WORDS + POOL_WORDS * PoolKind::ALL.len();
/// The most request ids that a dump lists.
const BATCH_IDS: usize = 1024;

#[derive(Debug)]
pub(super) struct Shared {
    beats: AtomicU64,
    phase: AtomicU8,
    pauses_begun: AtomicU64,
    pauses_ended: AtomicU64,
    steps: Board<STEP_SLOTS, STEP_WORDS>,
    batch: Board<4, { 1 + BATCH_IDS }>,
}

#[inline]
fn pack(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

fn unpack(word: u64) -> [u32; 2] {
    [word as u32, (word >> 32) as u32]
}

impl Shared {
    pub(super) fn new() -> Self {
        Self {
            beats: AtomicU64::new(0),
            phase: AtomicU8::new(INITIALISING),
            pauses_begun: AtomicU64::new(0),
            pauses_ended: AtomicU64::new(0),
            steps: Board::new(),
            batch: Board::new(),
        }
    }

    /// A number that grows with any progress, or `None` while no progress is expected.
    pub(super) fn progress(&self) -> Option<u64> {
        let pauses = self.pauses_ended.load(Acquire);
        let active = self.phase.load(Acquire) != IDLE && self.pauses_begun.load(Relaxed) == pauses;
        active.then(|| self.beats.load(Relaxed) + pauses)
    }

    pub(super) fn dump(&self) -> Dump {
        let mut batches = self.batch.read(|[count, ids @ ..]| {
            let count = count.load(Relaxed);
            (count, ids.iter().take(count as usize).map(|id| id.load(Relaxed)).collect())
        });
        let (batch_requests, request_ids) = batches.pop().unwrap_or_default();
        Dump {
            initialising: self.phase.load(Acquire) == INITIALISING,
            batch_requests,
            request_ids,
            recent: self.steps.read(unpack_step),
        }
    }
}

fn unpack_step(words: &[AtomicU64; STEP_WORDS]) -> StepFigures {
    let words = words.each_ref().map(|word| word.load(Relaxed));
    let [running, waiting] = unpack(words[1]);
    let [batch_requests, batch_tokens] = unpack(words[2]);
    let pools = words[HEADER_WORDS..].as_chunks::<POOL_WORDS>().0.iter().take(words[3] as usize);
    let pools = pools.map(|words| {
        let [[total, kind], [a, b], [c, d], [e, f]] = words.map(unpack);
        PoolFigures::from_terms(PoolKind::ALL[kind as usize], total, [a, b, c, d, e, f])
    });
    let pools = pools.collect();
    StepFigures { step: words[0], running, waiting, batch_requests, batch_tokens, pools }
}

/// Tells a [`Watchdog`](super::Watchdog) what the scheduler is doing.
///
/// It starts out initialising, which is watched. Dropping it counts as going idle.
#[derive(Debug)]
pub struct Heartbeat(pub(super) Arc<Shared>);

impl Heartbeat {
    /// Reports progress other than a step, such as one graph captured.
    #[inline]
    pub fn feed(&mut self) {
        // With one writer, a load and a store do the work of a much slower atomic addition.
        self.0.beats.store(self.0.beats.load(Relaxed) + 1, Relaxed);
    }

    /// Reports a completed step, and publishes its figures for the dump.
    #[inline]
    pub fn step(&mut self, figures: &StepFigures) {
        self.0.steps.publish(|words| {
            words[0].store(figures.step, Relaxed);
            words[1].store(pack(figures.running, figures.waiting), Relaxed);
            words[2].store(pack(figures.batch_requests, figures.batch_tokens), Relaxed);
            words[3].store(figures.pools.len() as u64, Relaxed);
            for (words, pool) in
                words[HEADER_WORDS..].as_chunks::<POOL_WORDS>().0.iter().zip(&figures.pools)
            {
                let [a, b, c, d, e, f] = pool.terms();
                words[0].store(pack(pool.total, pool.pool as u32), Relaxed);
                words[1].store(pack(a, b), Relaxed);
                words[2].store(pack(c, d), Relaxed);
                words[3].store(pack(e, f), Relaxed);
            }
        });
        self.feed();
    }

    /// Publishes the requests of the batch about to run. They stand until the next call, so it is
    /// needed only when the batch changes. This is not progress.
    #[inline]
    pub fn set_batch(&mut self, request_ids: impl IntoIterator<Item = u64>) {
        self.0.batch.publish(|[count, slots @ ..]| {
            let ids = request_ids.into_iter();
            let listed = ids.fold(0, |at, id| {
                if let Some(slot) = slots.get(at) {
                    slot.store(id, Relaxed);
                }
                at + 1
            });
            count.store(listed as u64, Relaxed);
        });
    }

    /// There is work, running or waiting. The timeout starts afresh if there was none before;
    /// saying it again is not progress.
    #[inline]
    pub fn working(&mut self) {
        if self.0.phase.load(Relaxed) != WORKING {
            self.feed();
            self.0.phase.store(WORKING, Release);
        }
    }

    /// There is no work, so no progress is expected until [`working`](Self::working).
    #[inline]
    pub fn idle(&mut self) {
        self.0.phase.store(IDLE, Release);
    }

    /// Declares something slow, such as a compilation, until the value is dropped. Pauses may nest.
    pub fn pause(&self) -> Pause {
        self.pauser().pause()
    }

    /// A handle with which other code, such as a model worker, can declare pauses.
    pub fn pauser(&self) -> Pauser {
        Pauser(Arc::clone(&self.0))
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        self.idle();
    }
}

/// Pauses a watchdog from any thread.
#[derive(Debug, Clone)]
pub struct Pauser(Arc<Shared>);

impl Pauser {
    /// The same as [`Heartbeat::pause`].
    pub fn pause(&self) -> Pause {
        self.0.pauses_begun.fetch_add(1, Relaxed);
        Pause(Arc::clone(&self.0))
    }
}

/// Keeps the watchdog quiet. The timeout starts afresh when the last pause is dropped.
#[derive(Debug)]
#[must_use = "the pause ends when this value is dropped"]
pub struct Pause(Arc<Shared>);

impl Drop for Pause {
    fn drop(&mut self) {
        self.0.pauses_ended.fetch_add(1, Release);
    }
}
