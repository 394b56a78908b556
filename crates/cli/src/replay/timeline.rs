//! The runtime's figures over simulated time, in bounded memory.

use std::time::Duration;

use batchloom_invariants::{PoolKind, StepFigures};
use batchloom_runtime::{Runtime, Stats};
use serde::Serialize;

/// Between half of this and this many samples are kept.
const MAX_SAMPLES: usize = 600;

#[derive(Debug, Clone)]
pub(super) struct Sample {
    pub time: Duration,
    pub figures: StepFigures,
    pub stats: Stats,
}

/// The share of a pool that was neither free nor evictable, over the steps.
#[derive(Debug, Clone, Copy, Serialize)]
pub(super) struct PoolUse {
    pub pool: PoolKind,
    pub total: u32,
    pub mean: f64,
    pub peak: f64,
}

#[derive(Debug, Default)]
pub(super) struct Timeline {
    pub samples: Vec<Sample>,
    interval: Duration,
    due: Duration,
    steps: u64,
    /// For each pool, the sum and the maximum of its used ids.
    used: [(u64, u32); PoolKind::ALL.len()],
}

impl Timeline {
    pub(super) fn record(&mut self, runtime: &Runtime, now: Duration) {
        let figures = runtime.figures();
        if figures.step > self.steps {
            self.steps = figures.step;
            for (pool, (sum, peak)) in figures.pools.iter().zip(&mut self.used) {
                (*sum, *peak) = (*sum + u64::from(pool.used()), pool.used().max(*peak));
            }
        }
        if now < self.due {
            return;
        }
        self.samples.push(Sample { time: now, figures: figures.clone(), stats: runtime.stats() });
        if self.samples.len() > MAX_SAMPLES {
            self.samples = self.samples.drain(..).step_by(2).collect();
            self.interval = now / self.samples.len() as u32;
        }
        self.due = now.saturating_add(self.interval);
    }

    pub(super) fn pool_use(&self, runtime: &Runtime) -> Vec<PoolUse> {
        let pools =
            runtime.figures().pools.iter().zip(self.used).map(|(pool, (sum, peak))| PoolUse {
                pool: pool.pool,
                total: pool.total,
                mean: sum as f64 / self.steps.max(1) as f64 / f64::from(pool.total),
                peak: f64::from(peak) / f64::from(pool.total),
            });
        pools.collect()
    }
}
