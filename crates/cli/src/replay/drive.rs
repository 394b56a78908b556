//! Runs the engine until every request of the trace has ended.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use batchloom_invariants::Snapshot;
use batchloom_runtime::{Engine, Progress};
use indicatif::ProgressBar;

use super::{arrivals::Arrivals, metered::Metered, outcomes::Outcomes, timeline::Timeline};

#[derive(Debug)]
pub(super) struct Replay<'a> {
    pub engine: Engine<Metered>,
    pub arrivals: Arrivals<'a>,
    pub outcomes: Outcomes<'a>,
    pub pace: Option<f64>,
    pub snapshot_at: Option<u64>,
    pub exports: super::exports::Exports,
    pub records: Records,
}

/// What is noted along the way.
#[derive(Debug, Default)]
pub(super) struct Records {
    pub timeline: Timeline,
    pub rebalances: Vec<(Duration, batchloom_eplb::Report)>,
    pub snapshot: Option<Snapshot>,
    /// Real time in the runtime: in all, and in its slowest step.
    pub control: Duration,
    pub slowest_step: Duration,
}

impl Replay<'_> {
    /// An error is a finding: a violation, or something wrong that the worker or a request was given.
    pub(super) fn run(&mut self) -> Result<()> {
        let bar = ProgressBar::new(self.outcomes.all.len() as u64);
        let result = self.serve(&bar);
        bar.finish_and_clear();
        result?;
        let findings = self.engine.worker_mut().sim.last_findings()?;
        ensure!(findings.is_empty(), "the last audit on the device found {}", findings[0]);
        Ok(())
    }

    fn serve(&mut self, bar: &ProgressBar) -> Result<()> {
        let started = Instant::now();
        loop {
            let figures = self.engine.runtime().figures();
            if self.snapshot_at.take_if(|step| figures.step >= *step).is_some() {
                self.records.snapshot = Some(self.engine.runtime().snapshot());
            }
            let progress = self.step(bar)?;
            let now = self.engine.now();
            self.records.timeline.record(self.engine.runtime(), now);
            self.records
                .rebalances
                .extend(self.engine.take_rebalance().map(|report| (now, report)));
            self.exports.update(self.engine.runtime_mut(), &self.records.rebalances);
            while let Some(completion) = self.engine.runtime_mut().take_completion() {
                self.arrivals.ended(completion.id.0 as usize, self.engine.runtime_mut());
                self.outcomes.completed(completion)?;
                bar.inc(1);
            }
            // A lull takes no real time here, so the audit of an idle engine is left to the last.
            let is_lull = self.engine.runtime().is_idle() && self.arrivals.next_time().is_some();
            if progress != Progress::Working || is_lull {
                let sim = &mut self.engine.worker_mut().sim;
                let next = self.arrivals.next_time().into_iter().chain(sim.next_transfer()).min();
                if next.is_none() && progress == Progress::Idle {
                    return Ok(());
                }
                sim.sleep_until(next.context("the runtime waits, but for nothing")?);
            }
            if let Some(pace) = self.pace {
                let _declared = self.engine.pauser().pause();
                let due = Duration::try_from_secs_f64(self.engine.now().as_secs_f64() / pace);
                thread::sleep(due.unwrap_or(Duration::MAX).saturating_sub(started.elapsed()));
            }
        }
    }

    /// Submits what has arrived, and takes one step.
    fn step(&mut self, bar: &ProgressBar) -> Result<Progress> {
        let (start, busy, now) = (Instant::now(), self.engine.worker().busy, self.engine.now());
        while let Some(index) = self.arrivals.next(now) {
            if let Err(refusal) = self.arrivals.submit(index, self.engine.runtime_mut(), now) {
                self.outcomes.refused(index, &refusal);
                self.arrivals.ended(index, self.engine.runtime_mut());
                bar.inc(1);
            }
        }
        let progress = self.engine.step()?;
        let spent = start.elapsed().saturating_sub(self.engine.worker().busy - busy);
        self.records.control += spent;
        self.records.slowest_step = self.records.slowest_step.max(spent);
        Ok(progress)
    }
}
