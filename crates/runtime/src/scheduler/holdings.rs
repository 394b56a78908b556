//! Tells the checks what the runtime holds: counters on every step, and identities for an audit.

use batchloom_invariants::{Holdings, Ledger, Owner, PoolFigures, PoolKind, RowUse};
use batchloom_pool_alloc::{PerPool, PoolId};
use batchloom_prefix_cache::{Holder, Sequence};

use super::{
    job::{JobId, Jobs},
    memory::Memory,
    sessions::Sessions,
};
use crate::Dimensions;

pub(crate) fn kind(pool: PoolId) -> PoolKind {
    match pool {
        PoolId::Full => PoolKind::Full,
        PoolId::Window => PoolKind::Window,
        PoolId::State => PoolKind::State,
        PoolId::Checkpoint => PoolKind::Checkpoint,
        PoolId::Row => PoolKind::Rows,
    }
}

/// The parts of a runtime that can hold an id.
pub(super) struct Books<'a> {
    pub dimensions: &'a Dimensions,
    pub memory: &'a Memory,
    pub jobs: &'a Jobs,
    pub running: &'a [JobId],
    pub sessions: &'a Sessions,
    /// Whether a listing includes the cache's check of its own shape.
    pub checks_tree: bool,
}

impl Books<'_> {
    fn running(&self) -> impl Iterator<Item = &Sequence> {
        self.running.iter().filter_map(|&id| self.jobs[id].seat.as_ref()).map(|seat| &seat.sequence)
    }

    /// Each pool's counters. What requests hold is recounted, so that a lost handle shows at once.
    #[inline]
    pub(super) fn figures(&self, mut visit: impl FnMut(PoolFigures)) {
        let (kv, Dimensions { pools, slab_weights, .. }) = (&self.memory.kv, self.dimensions);
        let (mut uncached, parked) = (PerPool::default(), self.sessions.held);
        self.running().for_each(|sequence| uncached += sequence.owned());
        let (cached, deferred) = (kv.cache().totals(), kv.deferred());
        let figures = |pool, total, available, term: &dyn Fn(PerPool) -> u32| PoolFigures {
            pool,
            total,
            available,
            evictable: term(cached.evictable),
            protected: term(cached.protected),
            session_held: term(parked),
            uncached: term(uncached),
            deferred: term(deferred),
        };
        for pool in PoolId::ALL.into_iter().filter(|&pool| pools[pool] > 0) {
            let available = kv.pools().allocator(pool).unused();
            visit(figures(kind(pool), pools[pool], available, &|counts| counts[pool]));
        }
        if let Some(slabs) = &kv.pools().slabs {
            let cost =
                |counts: PerPool| counts.weighted(*slab_weights).try_into().unwrap_or(u32::MAX);
            visit(figures(PoolKind::Slabs, self.dimensions.slabs, slabs.available(), &cost));
        }
    }
}

impl Holdings for Books<'_> {
    fn list(&self, ledger: &mut dyn Ledger) {
        self.figures(|figures| ledger.pool(&figures));
        let kv = &self.memory.kv;
        let slabs = kv.pools().slabs.as_ref();
        if let Some(slabs) = slabs {
            slabs.list_free(&mut |ids| ledger.free(PoolKind::Slabs, ids));
        }
        let mut backing = Vec::new();
        let mut enter =
            |ledger: &mut dyn Ledger, owner: &dyn Fn(u64) -> Owner, pool, holder, ids: &[u32]| {
                enter(ledger, owner, kind(pool), holder, ids);
                // A slab has the holder of the id that it backs.
                if let Some(slabs) =
                    slabs.filter(|it| holder != Holder::Free && it.weights()[pool] > 0)
                {
                    backing.clear();
                    slabs.append_backing(pool, ids, &mut backing);
                    enter(ledger, owner, PoolKind::Slabs, holder, &backing);
                }
            };
        kv.list(&mut |pool, holder, ids| enter(ledger, &Owner::Request, pool, holder, ids));
        kv.list_deferred(&mut |pool, holder, ids| {
            enter(ledger, &Owner::Deferred, pool, holder, ids)
        });

        let running = self.running().map(|sequence| (Owner::Request(sequence.id()), sequence));
        let parked = self.sessions.parked.values().map(|(id, it)| (Owner::Session(id.0), it));
        for (owner, sequence) in running.chain(parked) {
            sequence.list(&mut |pool, holder, ids| enter(ledger, &|_| owner, pool, holder, ids));
            if let Some(row) = sequence.row() {
                let (committed, allocated) = (sequence.committed().0, sequence.reserved().0);
                let width = self.dimensions.context_len.0;
                ledger.row(owner, RowUse { row: row.0, committed, allocated, width });
            }
        }
        if self.checks_tree
            && let Err(broken) = kv.cache().verify()
        {
            ledger.broken_tree(broken.node.into(), broken.what);
        }
    }

    fn last_owner(&self, pool: PoolKind, id: u32) -> Option<Owner> {
        let pool = PoolId::ALL.into_iter().find(|&it| kind(it) == pool)?;
        self.memory.last_taker(pool, id).map(Owner::Request)
    }
}

fn enter(
    ledger: &mut dyn Ledger,
    owner: &dyn Fn(u64) -> Owner,
    pool: PoolKind,
    holder: Holder,
    ids: &[u32],
) {
    match holder {
        Holder::Free => ledger.free(pool, ids),
        Holder::Cache { node, locks } => ledger.cached(pool, node.into(), locks, ids),
        Holder::Sequence(id) => ledger.owned(pool, owner(id), ids),
        Holder::Borrower(id) => ledger.borrowed(pool, owner(id), ids),
        Holder::Pin(id) => ledger.borrowed(pool, Owner::Pin(id), ids),
    }
}
