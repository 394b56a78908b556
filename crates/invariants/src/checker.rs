//! Decides which check runs when, and what follows from a failure.

use crate::{
    FaultKind, Finding, Holdings, PoolFigures, PoolKind, StepFigures, Violation,
    diagnose::diagnose, screen::Screen, snapshot::Listing,
};

/// Steps whose figures are kept for a report.
const RECENT_STEPS: usize = 1000;
/// The automatic interval between audits never exceeds this many steps.
const MAX_AUDIT_STEPS: u64 = 1000;
/// Spreading an audit over one step per this many ids keeps its cost a step constant.
const AUDITED_IDS_PER_STEP: u64 = 64;
/// In warn mode, one violation in this many is logged.
const WARN_EVERY: u64 = 1000;

/// Receives each step's figures and each violation, for metrics or logs.
pub trait StatsObserver {
    /// Called at the end of every step.
    fn on_step(&mut self, figures: &StepFigures) {
        let _ = figures;
    }

    /// Called when a check fails, in either [`Mode`].
    fn on_violation(&mut self, violation: &Violation) {
        let _ = violation;
    }
}

impl StatsObserver for () {}

/// What a failed check does.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
pub enum Mode {
    /// It returns the violation.
    #[default]
    Strict,
    /// It counts the violation, logs the first and every thousandth after, and returns `Ok`.
    Warn,
}

/// The settings of a [`Checker`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
pub struct CheckConfig {
    /// What a failed check does.
    pub mode: Mode,
    /// Steps between full audits. `None` takes one step for every 64 ids in the pools, and at most
    /// 1,000. `Some(0)` turns off [`Checker::step`] and [`Checker::idle`], to measure their cost.
    pub audit_every: Option<u32>,
    /// Logs every step's figures, at the info level.
    pub verbose: bool,
}

/// How much [`Checker::step`] checked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Checked {
    /// At most the pool equations.
    Equations,
    /// The equations, and who holds each id.
    Audited,
}

/// What a [`Checker`] has done so far. The counts are never reset.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Counters {
    /// Full audits run.
    pub audits: u64,
    /// Failed checks that concerned table rows alone.
    pub row_violations: u64,
    /// All other failed checks.
    pub other_violations: u64,
}

impl Counters {
    /// Failed checks of both kinds.
    pub fn violations(&self) -> u64 {
        self.row_violations + self.other_violations
    }
}

/// Checks the pool equations on every step, and audits identities now and then.
#[derive(Debug)]
pub struct Checker {
    config: CheckConfig,
    counters: Counters,
    screen: Screen,
    /// A ring; `oldest` is also the next entry to be overwritten.
    recent: Vec<StepFigures>,
    oldest: usize,
    steps_since_audit: u64,
    was_balanced: bool,
    warning: Option<Box<Violation>>,
}

impl Checker {
    /// A checker that has seen no step.
    pub fn new(config: CheckConfig) -> Self {
        Self {
            config,
            counters: Counters::default(),
            screen: Screen::default(),
            recent: Vec::with_capacity(RECENT_STEPS),
            oldest: 0,
            steps_since_audit: 0,
            was_balanced: true,
            warning: None,
        }
    }

    /// Checks the equations at the end of a step, without allocating. Audits `holdings` when an
    /// audit is due, and at once when an equation fails, so that the report names ids and owners.
    #[inline]
    pub fn step(
        &mut self,
        figures: &StepFigures,
        holdings: &impl Holdings,
    ) -> Result<Checked, Box<Violation>> {
        if self.config.audit_every == Some(0) {
            return Ok(Checked::Equations);
        }
        self.record(figures);
        let (balanced, ids) = figures.pools.iter().fold((true, 0), |(balanced, ids), pool| {
            (balanced & pool.balanced(), ids + u64::from(pool.total))
        });
        let automatic = (ids / AUDITED_IDS_PER_STEP).min(MAX_AUDIT_STEPS);
        self.steps_since_audit += 1;
        let due = self.steps_since_audit >= self.config.audit_every.map_or(automatic, u64::from);
        let was_balanced = std::mem::replace(&mut self.was_balanced, balanced);
        if due || (!balanced && (was_balanced || self.config.mode == Mode::Strict)) {
            return self.audit_against(&figures.pools, holdings).map(|()| Checked::Audited);
        }
        if !balanced {
            // A leak that warn mode has already explained must not cost an audit on every step.
            self.report(broken_equations(&figures.pools).collect())?;
        }
        Ok(Checked::Equations)
    }

    /// Audits an engine that has nothing to run. Whatever is counted as uncached or deferred must
    /// be listed by an owner, such as a queued request that already holds a state slot.
    pub fn idle(
        &mut self,
        figures: &StepFigures,
        holdings: &impl Holdings,
    ) -> Result<(), Box<Violation>> {
        if self.config.audit_every == Some(0) {
            return Ok(());
        }
        // A loop that polls while idle would otherwise push the real steps out of the ring.
        if self.recent().next_back() != Some(figures) {
            self.record(figures);
        }
        self.audit_against(&figures.pools, holdings)
    }

    /// Audits `holdings` now, whatever the interval.
    pub fn audit(&mut self, holdings: &impl Holdings) -> Result<(), Box<Violation>> {
        self.audit_against(&[], holdings)
    }

    /// Treats findings from elsewhere, such as an audit on the device, like this checker's own.
    pub fn report(&mut self, mut findings: Vec<Finding>) -> Result<(), Box<Violation>> {
        if findings.is_empty() {
            return Ok(());
        }
        let counter = if findings.iter().all(|finding| finding.pool == PoolKind::Rows) {
            &mut self.counters.row_violations
        } else {
            &mut self.counters.other_violations
        };
        *counter += 1;
        let occurrence = *counter;
        // A bare equation adds nothing to the audit that explained it, so it is only counted.
        let is_news = findings.iter().any(|finding| finding.kind != FaultKind::Equation);
        if self.config.mode == Mode::Warn && occurrence % WARN_EVERY != 1 && !is_news {
            return Ok(());
        }
        findings.sort_by_key(|finding| finding.kind);
        let step = self.recent().next_back().map_or(0, |figures| figures.step);
        let violation =
            Box::new(Violation { step, findings, recent: self.recent().cloned().collect() });
        if self.config.mode == Mode::Strict {
            return Err(violation);
        }
        if occurrence % WARN_EVERY == 1 {
            tracing::warn!(occurrence, "{violation}");
        }
        self.warning = Some(violation);
        Ok(())
    }

    /// In warn mode, the latest violation that has not been taken yet, for a [`StatsObserver`].
    #[inline]
    pub fn take_warning(&mut self) -> Option<Box<Violation>> {
        self.warning.take()
    }

    /// Audits run and violations found so far.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// The figures of the last 1,000 steps, oldest first.
    pub fn recent(&self) -> impl DoubleEndedIterator<Item = &StepFigures> {
        let (newer, older) = self.recent.split_at(self.oldest);
        older.iter().chain(newer)
    }

    #[inline]
    fn record(&mut self, figures: &StepFigures) {
        if self.config.verbose {
            log(figures);
        }
        if self.recent.len() < RECENT_STEPS {
            self.recent.push(figures.clone());
        } else {
            self.recent[self.oldest].assign(figures);
            self.oldest = if self.oldest + 1 == RECENT_STEPS { 0 } else { self.oldest + 1 };
        }
    }

    /// `reported` are the counters that came with the step, which the listing must bear out too.
    fn audit_against(
        &mut self,
        reported: &[PoolFigures],
        holdings: &dyn Holdings,
    ) -> Result<(), Box<Violation>> {
        self.counters.audits += 1;
        self.steps_since_audit = 0;
        if self.screen.is_clean(holdings, reported) {
            return Ok(());
        }
        let last_owner = &mut |pool, id| holdings.last_owner(pool, id);
        self.report(diagnose(&Listing::of(holdings), reported, last_owner))
    }
}

#[cold]
fn log(figures: &StepFigures) {
    tracing::info!("{figures}");
}

pub(crate) fn broken_equations(pools: &[PoolFigures]) -> impl Iterator<Item = Finding> {
    pools.iter().filter(|pool| !pool.balanced()).map(Finding::equation)
}
