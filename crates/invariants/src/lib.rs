#![doc = include_str!("../README.md")]

mod checker;
mod diagnose;
mod figures;
mod ledger;
mod screen;
mod snapshot;
mod violation;
pub mod watchdog;

pub use checker::{CheckConfig, Checked, Checker, Counters, Mode, StatsObserver};
pub use figures::{PoolFigures, PoolKind, StepFigures};
pub use ledger::{Holdings, Ledger, Owner, RowUse};
pub use snapshot::{Snapshot, SnapshotError};
pub use violation::{FaultKind, Finding, Violation};
