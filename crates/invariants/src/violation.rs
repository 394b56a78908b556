//! What the checks report.

use std::fmt;

use crate::{Owner, PoolFigures, PoolKind, StepFigures, figures::Term};

/// The kinds of fault, ordered from the most specific to the least.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "snake_case"))]
pub enum FaultKind {
    /// An id is on the free list more than once.
    DoubleFree,
    /// An id is in use after its holder gave it back.
    UseAfterFree,
    /// An id has two holders, outside the cache's locks.
    TwoOwners,
    /// An id is above the pool's total.
    OutOfRange,
    /// Id 0, which pads batches, is free or held.
    ReservedZero,
    /// A row on the device differs from the host's.
    TableMismatch,
    /// An id is neither free nor held.
    Lost,
    /// A cached id has more readers than locks, so it could be evicted while in use.
    MissingLock,
    /// A cached id has more locks than readers, so it can never be evicted.
    LeakedLock,
    /// A row breaks `committed <= allocated <= width`.
    Lengths,
    /// The cache's own sanity check failed.
    BrokenTree,
    /// A counter differs from a recount.
    CounterDrift,
    /// A pool's counters do not add up to its total.
    Equation,
}

impl fmt::Display for FaultKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::DoubleFree => "double free",
            Self::UseAfterFree => "use after free",
            Self::TwoOwners => "two owners",
            Self::OutOfRange => "out of range",
            Self::ReservedZero => "reserved id 0",
            Self::TableMismatch => "table mismatch",
            Self::Lost => "lost",
            Self::MissingLock => "missing lock",
            Self::LeakedLock => "leaked lock",
            Self::Lengths => "bad lengths",
            Self::BrokenTree => "broken tree",
            Self::CounterDrift => "counter drift",
            Self::Equation => "pool equation",
        })
    }
}

/// One fault, with the ids and owners that it concerns.
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Finding {
    /// What is wrong.
    pub kind: FaultKind,
    /// The pool that `ids` belong to.
    pub pool: PoolKind,
    /// The lowest ids concerned, at most [`Finding::NAMED`].
    pub ids: Vec<u32>,
    /// How many ids are concerned in all.
    pub count: u64,
    /// Who holds them or held them last, at most [`Finding::NAMED`].
    pub owners: Vec<Owner>,
    /// The particulars, in words.
    pub detail: String,
}

impl Finding {
    /// The most ids, and the most owners, that the audit names in one finding.
    pub const NAMED: usize = 8;

    pub(crate) fn new(kind: FaultKind, pool: PoolKind, detail: String) -> Self {
        Self { kind, pool, ids: Vec::new(), count: 0, owners: Vec::new(), detail }
    }

    pub(crate) fn equation(figures: &PoolFigures) -> Self {
        let terms = Term::NAMES.into_iter().zip(figures.terms());
        let terms: Vec<_> = terms.map(|(name, count)| format!("{name} {count}")).collect();
        let (sum, total) = (figures.sum(), figures.total);
        let detail = format!("{} = {sum}, but the total is {total}", terms.join(" + "));
        Self {
            count: sum.abs_diff(total.into()),
            ..Self::new(FaultKind::Equation, figures.pool, detail)
        }
    }
}

/// Writes `items` with commas between them.
pub(crate) fn write_list(f: &mut fmt::Formatter<'_>, items: &[impl fmt::Display]) -> fmt::Result {
    let mut items = items.iter().enumerate();
    items.try_for_each(|(at, item)| write!(f, "{}{item}", if at == 0 { "" } else { ", " }))
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in the {} pool", self.kind, self.pool)?;
        if !self.ids.is_empty() {
            write!(f, ": {}{} ", self.pool.unit(), if self.count > 1 { "s" } else { "" })?;
            write_list(f, &self.ids)?;
            if self.count > self.ids.len() as u64 {
                write!(f, " and {} more", self.count - self.ids.len() as u64)?;
            }
        }
        if !self.owners.is_empty() {
            f.write_str(" (")?;
            write_list(f, &self.owners)?;
            f.write_str(")")?;
        }
        if self.detail.is_empty() { Ok(()) } else { write!(f, ": {}", self.detail) }
    }
}

/// A failed check: everything that is wrong, and the steps that led to it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Violation {
    /// The last step that the checker saw.
    pub step: u64,
    /// The faults, most specific first.
    pub findings: Vec<Finding>,
    /// The figures of up to 1,000 steps, oldest first.
    pub recent: Vec<StepFigures>,
}

/// Writes the last few of `steps`, each on a new line.
pub(crate) fn write_last_steps(f: &mut fmt::Formatter<'_>, steps: &[StepFigures]) -> fmt::Result {
    const SHOWN: usize = 3;
    if !steps.is_empty() {
        f.write_str("\nlast steps:")?;
    }
    steps[steps.len().saturating_sub(SHOWN)..].iter().try_for_each(|step| write!(f, "\n  {step}"))
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 12;
        write!(f, "invariant violated at step {}:", self.step)?;
        self.findings.iter().take(SHOWN).try_for_each(|finding| write!(f, "\n  {finding}"))?;
        if self.findings.len() > SHOWN {
            write!(f, "\n  and {} more", self.findings.len() - SHOWN)?;
        }
        write_last_steps(f, &self.recent)
    }
}

impl std::error::Error for Violation {}
