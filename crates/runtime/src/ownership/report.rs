//! The outcome of a table audit. It holds only sums, minima and maxima, so no thread order shows.

use batchloom_invariants::{FaultKind, Finding, PoolKind};

use super::Claims;

/// The kinds that a table audit finds, in the order of `Kind` in `ownership.cu`.
pub(crate) const KINDS: [FaultKind; 7] = [
    FaultKind::DoubleFree,
    FaultKind::UseAfterFree,
    FaultKind::TwoOwners,
    FaultKind::OutOfRange,
    FaultKind::ReservedZero,
    FaultKind::TableMismatch,
    FaultKind::Lost,
];

/// All that was found of one kind.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Fault {
    /// What is wrong.
    pub kind: FaultKind,
    /// How many pages. A table mismatch counts rows; a bad id counts each time it is listed.
    pub count: u64,
    /// The lowest bad page. A table mismatch has none.
    pub page: Option<u32>,
    /// The lowest and the highest row that hold that page, or that mismatch.
    pub rows: Option<[u32; 2]>,
}

impl Fault {
    fn finding(&self, claims: &Claims) -> Finding {
        let mut rows = self.rows.map_or(Vec::new(), Vec::from);
        rows.dedup();
        let readers = claims.rows().iter().filter(|claim| rows.contains(&claim.row));
        let holders = self.page.into_iter().flat_map(|page| claims.holders(page));
        let mut owners = Vec::new();
        for owner in readers.map(|claim| claim.owner).chain(holders) {
            if owners.len() < Finding::NAMED && !owners.contains(&owner) {
                owners.push(owner);
            }
        }
        let pool = claims.pool();
        let (pool, ids, detail) = match (self.page, &rows[..]) {
            (None, _) => {
                (PoolKind::Rows, rows, format!("the table does not hold the host's {pool} pages"))
            }
            (Some(page), []) => (pool, vec![page], "in no row of the table".into()),
            (Some(page), [row]) => (pool, vec![page], format!("in row {row} of the table")),
            (Some(page), [low, .., high]) => {
                (pool, vec![page], format!("in rows {low} and {high} of the table"))
            }
        };
        Finding { kind: self.kind, pool, ids, count: self.count, owners, detail }
    }
}

/// What an audit of a page table found. The kernel and its twin give equal reports.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[must_use = "a report may hold faults"]
pub struct Report {
    faults: Vec<Fault>,
}

impl Report {
    /// Whether nothing is wrong.
    pub fn is_clean(&self) -> bool {
        self.faults.is_empty()
    }

    /// One entry for each kind that was found, most specific first.
    pub fn faults(&self) -> &[Fault] {
        &self.faults
    }

    /// Names the kinds, pages and owners. `claims` must be the ones that were audited.
    pub fn findings(&self, claims: &Claims) -> Vec<Finding> {
        self.faults.iter().map(|fault| fault.finding(claims)).collect()
    }

    /// Keeps those of `faults` that have a count.
    pub(crate) fn new(faults: impl IntoIterator<Item = Fault>) -> Self {
        Self { faults: faults.into_iter().filter(|fault| fault.count > 0).collect() }
    }
}
