//! Recounts who holds every id, and checks the manager's counters against that.

use std::collections::{BTreeMap, BTreeSet};

use batchloom_pool_alloc::{PerPool, PoolId};
use batchloom_prefix_cache::{Holder, KvManager, Sequence, Totals};

/// The one holder of each id.
#[derive(Debug, PartialEq)]
pub(crate) struct Books([Vec<Holder>; PoolId::ALL.len()]);

impl Books {
    /// Panics unless each id has one holder, each lock a borrower, and each counter is right.
    pub(crate) fn audit<'a>(
        kv: &KvManager,
        sequences: impl IntoIterator<Item = &'a Sequence>,
    ) -> Self {
        kv.cache().verify().unwrap();
        let total = |pool| kv.pools().allocator(pool).total() as usize;
        let mut holders = PoolId::ALL.map(|pool| vec![None; total(pool)]);
        let (mut borrowed, mut pinned) = (BTreeMap::new(), BTreeSet::new());
        let mut note = |pool: PoolId, holder, ids: &[u32]| {
            for &id in ids {
                if let Holder::Pin(_) = holder {
                    pinned.insert((pool as usize, id));
                }
                if let Holder::Borrower(_) | Holder::Pin(_) = holder {
                    *borrowed.entry((pool as usize, id)).or_insert(0) += 1;
                } else if let Some(first) = holders[pool as usize][id as usize - 1].replace(holder)
                {
                    panic!("{id} of the {pool} is held by {first:?} and {holder:?}");
                }
            }
        };
        kv.list(&mut note);
        let mut deferred = PerPool::default();
        kv.list_deferred(&mut |pool, holder, ids| {
            deferred[pool] += if let Holder::Sequence(_) = holder { ids.len() as u32 } else { 0 };
            note(pool, holder, ids);
        });
        assert_eq!(kv.deferred(), deferred);
        let owned: Vec<_> = sequences
            .into_iter()
            .inspect(|sequence| sequence.list(&mut note))
            .map(Sequence::owned)
            .collect();

        let found =
            |holders: Vec<Option<_>>| holders.into_iter().map(|it| it.expect("an id is lost"));
        let books = Self(holders.map(|holders| found(holders).collect()));
        let mut totals = Totals::default();
        for pool in PoolId::ALL {
            for (id, holder) in books.of(pool) {
                let locks = if let Holder::Cache { locks, .. } = holder {
                    let side =
                        if locks > 0 { &mut totals.protected } else { &mut totals.evictable };
                    side[pool] += 1;
                    locks
                } else {
                    0
                };
                let borrowers = borrowed.remove(&(pool as usize, id)).unwrap_or(0);
                assert_eq!(locks, borrowers, "locks on {id} of the {pool}, held by {holder:?}");
            }
            let private = books.count(pool, |holder| matches!(holder, Holder::Sequence(_)));
            assert_eq!(private, deferred[pool] + owned.iter().map(|it| it[pool]).sum::<u32>());
            let under_pins = pinned.iter().filter(|it| it.0 == pool as usize).count();
            assert_eq!(kv.pinned()[pool] as usize, under_pins);
            assert_eq!(kv.obtainable(pool), books.count(pool, is_obtainable));
        }
        assert_eq!(kv.cache().totals(), totals);
        assert!(borrowed.is_empty(), "borrowed, but in no pool: {borrowed:?}");
        books
    }

    pub(crate) fn of(&self, pool: PoolId) -> impl Iterator<Item = (u32, Holder)> {
        (1..).zip(self.0[pool as usize].iter().copied())
    }

    pub(crate) fn holder(&self, pool: PoolId, id: u32) -> Holder {
        self.0[pool as usize][id as usize - 1]
    }

    pub(crate) fn count(&self, pool: PoolId, counts: impl Fn(Holder) -> bool) -> u32 {
        self.of(pool).filter(|&(_, holder)| counts(holder)).count() as u32
    }

    pub(crate) fn cached(&self, pool: PoolId) -> impl Iterator<Item = u32> {
        self.of(pool).filter(|(_, holder)| matches!(holder, Holder::Cache { .. })).map(|(id, _)| id)
    }
}

pub(crate) fn is_obtainable(holder: Holder) -> bool {
    matches!(holder, Holder::Free | Holder::Cache { locks: 0, .. })
}
