//! A stand-in engine made of plain lists, into which tests plant faults.

use std::cell::Cell;

use batchloom_invariants::{
    CheckConfig, Checker, FaultKind, Finding, Holdings, Ledger, Owner, PoolFigures, PoolKind,
    RowUse, StepFigures,
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Free,
    Owned(Owner),
    Cached { node: u64, locks: u32 },
    Borrowed(Owner),
}

#[derive(Debug, Clone)]
pub(crate) struct Engine {
    pub(crate) figures: PoolFigures,
    pub(crate) lists: Vec<(Role, Vec<u32>)>,
    pub(crate) rows: Vec<(Owner, RowUse)>,
    pub(crate) broken: Option<&'static str>,
    pub(crate) times_listed: Cell<u32>,
}

pub(crate) const ONE: Owner = Owner::Request(1);
pub(crate) const TWO: Owner = Owner::Request(2);
/// What [`Engine`] answers when asked who held an id last.
pub(crate) const GONE: Owner = Owner::Request(99);

impl Engine {
    /// An engine whose counters agree with `lists`.
    pub(crate) fn new(pool: PoolKind, total: u32, lists: Vec<(Role, Vec<u32>)>) -> Self {
        let figures = PoolFigures::new(pool, total);
        let mut engine =
            Self { figures, lists, rows: Vec::new(), broken: None, times_listed: Cell::new(0) };
        engine.figures = engine.recount();
        engine
    }

    /// Two requests that share a locked node, beside an unlocked node and a session.
    pub(crate) fn busy(pool: PoolKind) -> Self {
        let lists = vec![
            (Role::Free, vec![12, 11, 10]),
            (Role::Owned(ONE), vec![3, 4]),
            (Role::Owned(TWO), vec![5, 6]),
            (Role::Cached { node: 7, locks: 2 }, vec![1, 2]),
            (Role::Cached { node: 8, locks: 0 }, vec![7, 8]),
            (Role::Owned(Owner::Session(5)), vec![9]),
            (Role::Borrowed(ONE), vec![1, 2]),
            (Role::Borrowed(TWO), vec![1, 2]),
        ];
        Self::new(pool, 12, lists)
    }

    pub(crate) fn ids(&mut self, role: Role) -> &mut Vec<u32> {
        &mut self.lists.iter_mut().find(|list| list.0 == role).unwrap().1
    }

    pub(crate) fn recount(&self) -> PoolFigures {
        let mut figures = PoolFigures::new(self.figures.pool, self.figures.total);
        for (role, ids) in &self.lists {
            *match role {
                Role::Free => &mut figures.available,
                Role::Owned(Owner::Session(_)) => &mut figures.session_held,
                Role::Owned(Owner::Deferred(_)) => &mut figures.deferred,
                Role::Owned(_) => &mut figures.uncached,
                Role::Cached { locks: 0, .. } => &mut figures.evictable,
                Role::Cached { .. } => &mut figures.protected,
                Role::Borrowed(_) => continue,
            } += ids.len() as u32;
        }
        figures
    }

    pub(crate) fn at_step(&self, step: u64) -> StepFigures {
        StepFigures { step, pools: [self.figures].into_iter().collect(), ..StepFigures::default() }
    }

    /// What a step under the default settings finds.
    pub(crate) fn findings(&self) -> Vec<Finding> {
        let result = Checker::new(CheckConfig::default()).step(&self.at_step(1), self);
        result.err().map_or(Vec::new(), |violation| violation.findings)
    }

    #[track_caller]
    pub(crate) fn reports(&self, kind: FaultKind, ids: &[u32], owners: &[Owner]) {
        let findings = self.findings();
        let is_it =
            |found: &Finding| (found.kind, &*found.ids, &*found.owners) == (kind, ids, owners);
        assert!(findings.iter().any(is_it), "{findings:#?}");
    }
}

impl Holdings for Engine {
    fn list(&self, ledger: &mut dyn Ledger) {
        self.times_listed.set(self.times_listed.get() + 1);
        let pool = self.figures.pool;
        ledger.pool(&self.figures);
        for (role, ids) in &self.lists {
            match *role {
                Role::Free => ledger.free(pool, ids),
                Role::Owned(owner) => ledger.owned(pool, owner, ids),
                Role::Cached { node, locks } => ledger.cached(pool, node, locks, ids),
                Role::Borrowed(owner) => ledger.borrowed(pool, owner, ids),
            }
        }
        self.rows.iter().for_each(|&(owner, row)| ledger.row(owner, row));
        self.broken.iter().for_each(|what| ledger.broken_tree(7, what));
    }

    fn last_owner(&self, _pool: PoolKind, _id: u32) -> Option<Owner> {
        Some(GONE)
    }
}
