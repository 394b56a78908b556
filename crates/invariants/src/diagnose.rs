//! The audit's second pass, which names every fault. It runs only when something is wrong.
//!
//! It sorts the ids that were listed, so its memory does not depend on the totals claimed.

use std::ops::Range;

use crate::{
    FaultKind, Finding, Owner, PoolFigures, PoolKind,
    checker::broken_equations,
    figures::Term,
    snapshot::{Listing, Pool},
};

/// Findings of one kind in one pool beyond this many are merged into one.
const FINDINGS_PER_KIND: usize = 8;
/// Last owners are looked up for this many lost ids in each pool.
const TRACED_LOST_IDS: usize = 4096;

type LastOwner<'a> = &'a mut dyn FnMut(PoolKind, u32) -> Option<Owner>;

/// One way in which an id was listed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Use {
    Free,
    Owned(Owner),
    Cached {
        node: Owner,
        locks: u32,
    },
    Borrowed(Owner),
    /// The owner's table row, which it need not own: a session may lend its row to a turn.
    Row(Owner),
}

impl Use {
    fn owner(self) -> Option<Owner> {
        match self {
            Self::Free => None,
            Self::Owned(owner) | Self::Borrowed(owner) | Self::Row(owner) => Some(owner),
            Self::Cached { node, .. } => Some(node),
        }
    }
}

/// One pool's findings. Ids with the same fault and the same owners share a finding.
struct Findings {
    pool: PoolKind,
    found: Vec<Finding>,
}

impl Findings {
    fn add(&mut self, kind: FaultKind, ids: Range<u64>, owners: &[Owner], detail: &str) {
        let of_kind = || self.found.iter().enumerate().filter(|(_, found)| found.kind == kind);
        let same = of_kind().find(|(_, found)| found.owners == owners && found.detail == detail);
        let at = same.or_else(|| of_kind().nth(FINDINGS_PER_KIND)).map(|(at, _)| at);
        let is_rest = of_kind().count() == FINDINGS_PER_KIND;
        let at = at.unwrap_or_else(|| {
            let detail = if is_rest { "further faults of this kind" } else { detail };
            self.found.push(Finding::new(kind, self.pool, detail.to_owned()));
            self.found.len() - 1
        });
        let finding = &mut self.found[at];
        finding.count += ids.end - ids.start;
        finding.ids.extend(ids.map(|id| id as u32).take(Finding::NAMED - finding.ids.len()));
        extend_distinct(&mut finding.owners, owners.iter().copied());
    }
}

fn extend_distinct(named: &mut Vec<Owner>, owners: impl Iterator<Item = Owner>) {
    for owner in owners {
        if named.len() < Finding::NAMED && !named.contains(&owner) {
            named.push(owner);
        }
    }
}

pub(crate) fn diagnose(
    listing: &Listing,
    reported: &[PoolFigures],
    last_owner: LastOwner<'_>,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut counters = reported.to_vec();
    for pool in &listing.pools {
        findings.extend(identities(listing, pool, last_owner));
        let listed = listing.figures(pool);
        if !counters.contains(&listed) {
            counters.push(listed);
        }
        for figures in counters.iter().filter(|figures| figures.pool == pool.pool) {
            findings.extend(drift(listing, pool, figures));
        }
    }
    findings.extend(broken_equations(&counters));

    let mut rows = Findings { pool: PoolKind::Rows, found: Vec::new() };
    for (owner, row) in listing.rows.iter().map(|row| (row.owner, row.lengths())) {
        if !row.lengths_in_order() {
            let detail = format!(
                "committed {} <= allocated {} <= width {} does not hold",
                row.committed, row.allocated, row.width
            );
            rows.add(FaultKind::Lengths, only(row.row), &[owner], &detail);
        }
    }
    let mut tree = Findings { pool: PoolKind::Full, found: Vec::new() };
    for broken in &listing.broken_nodes {
        tree.add(FaultKind::BrokenTree, 0..0, &[Owner::CacheNode(broken.node)], &broken.what);
    }
    findings.extend(rows.found.into_iter().chain(tree.found));
    findings
}

fn only(id: u32) -> Range<u64> {
    u64::from(id)..u64::from(id) + 1
}

/// Checks that each id of the pool has exactly one holder, and as many locks as readers.
fn identities(listing: &Listing, pool: &Pool, last_owner: LastOwner<'_>) -> Vec<Finding> {
    // Each mention is an id and an index into `uses`, which keeps the sort small.
    let mut uses = Vec::new();
    let mut mentions: Vec<(u32, u32)> = Vec::new();
    let mut mention = |how: Use, ids: &[u32]| {
        mentions.extend(ids.iter().map(|&id| (id, uses.len() as u32)));
        uses.push(how);
    };
    for claim in listing.claims(pool) {
        let how = match claim.owner {
            None => Use::Free,
            Some(node @ Owner::CacheNode(_)) => Use::Cached { node, locks: claim.locks },
            Some(owner) => Use::Owned(owner),
        };
        mention(how, claim.ids);
    }
    for held in listing.owners.iter().filter(|held| held.pool == pool.pool) {
        mention(Use::Borrowed(held.owner), &held.shared);
    }
    if pool.pool == PoolKind::Rows {
        listing.rows.iter().for_each(|row| mention(Use::Row(row.owner), &[row.lengths().row]));
    }
    mentions.sort_unstable();

    let mut audit = PoolAudit {
        findings: Findings { pool: pool.pool, found: Vec::new() },
        total: pool.total,
        last_owner,
        traces_left: TRACED_LOST_IDS,
    };
    let end = u64::from(pool.total) + 1;
    let mut next = 1;
    let mut of_id = Vec::new();
    for group in mentions.chunk_by(|a, b| a.0 == b.0) {
        let id = group[0].0;
        audit.lost(next..end.min(id.into()));
        next = u64::from(id) + 1;
        of_id.clear();
        of_id.extend(group.iter().map(|&(_, at)| uses[at as usize]));
        audit.judge(id, &of_id);
    }
    audit.lost(next..end);
    audit.findings.found
}

struct PoolAudit<'a> {
    findings: Findings,
    total: u32,
    last_owner: LastOwner<'a>,
    traces_left: usize,
}

impl PoolAudit<'_> {
    fn lost(&mut self, mut ids: Range<u64>) {
        const NOBODY: &str = "neither free nor held";
        while self.traces_left > 0
            && let Some(id) = ids.next()
        {
            self.traces_left -= 1;
            let last = (self.last_owner)(self.findings.pool, id as u32);
            let detail =
                if last.is_some() { "dropped by the last holder, and never freed" } else { NOBODY };
            self.findings.add(FaultKind::Lost, id..id + 1, last.as_slice(), detail);
        }
        if !ids.is_empty() {
            self.findings.add(FaultKind::Lost, ids, &[], NOBODY);
        }
    }

    /// Judges one id by all the ways in which it was listed.
    fn judge(&mut self, id: u32, uses: &[Use]) {
        let count = |wanted: fn(&Use) -> bool| uses.iter().filter(|how| wanted(how)).count();
        let frees = count(|how| matches!(how, Use::Free));
        let holders = count(|how| matches!(how, Use::Owned(_) | Use::Cached { .. }));
        let readers = count(|how| matches!(how, Use::Borrowed(_)));
        let row_users = count(|how| matches!(how, Use::Row(_)));
        let locks = uses.iter().find_map(|how| match how {
            Use::Cached { locks, .. } => Some(*locks as usize),
            _ => None,
        });
        let mut report = |kind, detail: &str| {
            let mut owners = Vec::new();
            extend_distinct(&mut owners, uses.iter().filter_map(|how| how.owner()));
            if owners.is_empty() && kind == FaultKind::DoubleFree {
                owners.extend((self.last_owner)(self.findings.pool, id));
            }
            self.findings.add(kind, only(id), &owners, detail);
        };

        if id == 0 || id > self.total {
            let kind = if id == 0 { FaultKind::ReservedZero } else { FaultKind::OutOfRange };
            let place = if frees > 0 { "on the free list" } else { "in use" };
            return report(kind, &format!("{place}, but the pool's ids are 1 to {}", self.total));
        }
        if frees > 1 {
            report(FaultKind::DoubleFree, &format!("on the free list {frees} times"));
        }
        if frees > 0 && uses.len() > frees {
            report(FaultKind::UseAfterFree, "on the free list while in use");
        }
        if holders > 1 || row_users > 1 {
            report(FaultKind::TwoOwners, &format!("held {} times", holders.max(row_users)));
        } else if holders == 1 && readers > 0 && locks.is_none() {
            report(FaultKind::TwoOwners, "read as cached, but held outside the cache");
        } else if let Some(locks) = locks.filter(|&locks| locks != readers) {
            let kind = if locks > readers { FaultKind::LeakedLock } else { FaultKind::MissingLock };
            report(kind, &format!("locks {locks}, readers {readers}"));
        }
        if frees + holders == 0 {
            report(FaultKind::Lost, "still read, but neither free nor held");
        }
    }
}

/// Compares each of the engine's counters with a recount.
fn drift(listing: &Listing, pool: &Pool, figures: &PoolFigures) -> Vec<Finding> {
    let mut findings = Vec::new();
    let new = |detail| Finding::new(FaultKind::CounterDrift, pool.pool, detail);
    if figures.total != pool.total {
        findings.push(new(format!("total is {}, but the pool has {}", figures.total, pool.total)));
    }
    for (term, (name, counter)) in Term::NAMES.into_iter().zip(figures.terms()).enumerate() {
        let claims = || {
            listing
                .claims(pool)
                .filter(|claim| claim.term as usize == term && !claim.ids.is_empty())
        };
        let count: u64 = claims().map(|claim| claim.ids.len() as u64).sum();
        if count != u64::from(counter) {
            let mut ids: Vec<u32> = claims().flat_map(|claim| claim.ids).copied().collect();
            ids.sort_unstable();
            let ids = ids[..ids.len().min(Finding::NAMED)].to_vec();
            let mut owners = Vec::new();
            extend_distinct(&mut owners, claims().filter_map(|claim| claim.owner));
            let detail = format!("{name} is {counter}, but a recount gives {count}");
            findings.push(Finding { ids, count, owners, ..new(detail) });
        }
    }
    findings
}
