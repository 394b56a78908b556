//! What the watchdog reports.

use std::{fmt, time::Duration};

use crate::{
    StepFigures,
    violation::{write_last_steps, write_list},
};

/// Which timeout ran out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Severity {
    /// Raised again after each further timeout, for as long as the stall lasts.
    Soft,
    /// Raised once for a stall. The default action ends the process.
    Hard,
}

/// The state that the scheduler last published.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Dump {
    /// Whether the engine was still starting.
    pub initialising: bool,
    /// How many requests the latest batch has.
    pub batch_requests: u64,
    /// Their ids, or the first 1,024.
    pub request_ids: Vec<u64>,
    /// The figures of up to 15 steps, oldest first, each with every pool's counters.
    pub recent: Vec<StepFigures>,
}

/// A stall.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Alarm {
    /// Which timeout ran out.
    pub severity: Severity,
    /// The time since the watchdog last saw progress.
    pub stalled_for: Duration,
    /// What the scheduler was doing.
    pub dump: Dump,
}

impl fmt::Display for Alarm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { severity, stalled_for, dump } = self;
        let severity = if *severity == Severity::Hard { "hard" } else { "soft" };
        let phase = if dump.initialising { "initialising" } else { "working" };
        write!(f, "{severity} watchdog timeout: no progress for {stalled_for:.1?} while {phase}")?;
        if dump.batch_requests > 0 {
            write!(f, "\nbatch of {}, request ids: ", dump.batch_requests)?;
            write_list(f, &dump.request_ids)?;
        }
        write_last_steps(f, &dump.recent)
    }
}
