//! How much memory admission keeps back. Pages are counted exactly; only output is estimated.

use batchloom_pool_alloc::{PerPool, PoolId, TokenCount};
use batchloom_prefix_cache::Sequence;

use super::{
    Runtime,
    job::{Job, JobId, Phase},
};

/// Output beyond this many tokens is too far off to keep memory for.
const HORIZON: u32 = 4096;
const INITIAL_RATIO: f64 = 0.7;
/// The ratio falls to this share of its initial value, over this many decode steps.
const FLOOR: f64 = 0.14;
const DECAY_STEPS: f64 = 600.0;
/// After a retraction, each survivor is expected to run at least this much longer.
const GRACE_TOKENS: u64 = 20;

/// The share of their remaining output that running requests are expected to need at once.
#[derive(Debug)]
pub(super) struct NewTokenRatio {
    initial: f64,
    current: f64,
}

impl NewTokenRatio {
    pub(super) fn new(conservativeness: f64) -> Self {
        let initial = (INITIAL_RATIO * conservativeness).min(1.0);
        Self { initial, current: initial }
    }

    pub(super) fn reset(&mut self) {
        self.current = self.initial;
    }

    #[inline]
    pub(super) fn decay(&mut self) {
        let floor = FLOOR * self.initial;
        self.current = floor.max(self.current - (self.initial - floor) / DECAY_STEPS);
    }

    pub(super) fn after_retraction<'a>(&mut self, survivors: impl Iterator<Item = &'a Job>) {
        let (mut expected, mut most) = (0, 1);
        for job in survivors {
            let output = u64::from((job.text.len() - job.prompt).0);
            expected += output + GRACE_TOKENS;
            most += output + u64::from(job.outputs_left);
        }
        self.current = (expected as f64 / most as f64).min(1.0);
    }

    fn of(&self, tokens: u32) -> u32 {
        (self.current * f64::from(tokens.min(HORIZON))) as u32
    }
}

impl Runtime {
    /// What the running requests are expected to take, beyond what they have.
    pub(super) fn running_outlook(&self) -> PerPool {
        let mut sum = PerPool::default();
        self.running.iter().for_each(|&id| sum += self.seated_outlook(id));
        sum
    }

    pub(super) fn seated_outlook(&self, id: JobId) -> PerPool {
        let job = &self.jobs[id];
        let Some(seat) = &job.seat else { return PerPool::default() };
        match seat.phase {
            Phase::Decode => {
                self.growth(&seat.sequence, seat.sequence.reserved(), job.decodes_left())
            }
            Phase::Prefill | Phase::Transfer { .. } => self.outlook(job, &seat.sequence),
        }
    }

    /// What a request whose prefill is still to come is expected to take.
    pub(super) fn outlook(&self, job: &Job, sequence: &Sequence) -> PerPool {
        let expected = self.growth(sequence, job.text.len(), job.outputs_left.saturating_sub(1));
        let least = self.least_to_start(job, sequence);
        PerPool::from_fn(|pool| expected[pool].max(least[pool]))
    }

    /// What a request cannot get through its prefill without.
    pub(super) fn least_to_start(&self, job: &Job, sequence: &Sequence) -> PerPool {
        let kv = &self.memory.kv;
        if self.settings.remote_prefill {
            return kv.demand_received(sequence, job.text.len());
        }
        let mut need = kv.demand(sequence, job.text.len());
        // Window pages slide out between chunks.
        need[PoolId::Window] = kv.demand(sequence, self.least_end(job, sequence))[PoolId::Window];
        need
    }

    /// The demand of `len` tokens and of the part of `decodes` more that is expected.
    fn growth(&self, sequence: &Sequence, len: TokenCount, decodes: u32) -> PerPool {
        let (layout, step) = (&self.dimensions.layout, self.dimensions.decode_tokens);
        let output = self.ratio.of(decodes).max(decodes.min(step));
        let mut need = self.memory.kv.demand(sequence, len + TokenCount(output));
        if let Some(window) = layout.window_pages() {
            // Its own window pages never outgrow one window, a started page and a step.
            let step = layout.page.pages_for(TokenCount(step)).0;
            let room = (window.0 + 1).saturating_sub(sequence.owned()[PoolId::Window]);
            need[PoolId::Window] = need[PoolId::Window].min(room + step);
        }
        need
    }
}
