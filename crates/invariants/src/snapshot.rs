//! An engine's holdings as plain data, which is also the layout of a snapshot file.

use crate::{
    Holdings, Ledger, Owner, PoolFigures, PoolKind, RowUse, diagnose::diagnose, figures::Term,
};

/// Declares a record of the file. A misspelt key is refused, as it would read as an empty list.
macro_rules! record {
    ($($item:item)*) => {$(
        #[derive(Debug, Clone, PartialEq, Eq)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        #[cfg_attr(feature = "serde", serde(deny_unknown_fields))]
        $item
    )*};
}

record! {
    #[derive(Default)]
    pub(crate) struct Listing {
        version: u32,
        #[cfg_attr(feature = "serde", serde(default))]
        step: u64,
        pub(crate) pools: Vec<Pool>,
        #[cfg_attr(feature = "serde", serde(default))]
        pub(crate) owners: Vec<Held>,
        #[cfg_attr(feature = "serde", serde(default))]
        pub(crate) cached: Vec<Node>,
        #[cfg_attr(feature = "serde", serde(default))]
        pub(crate) rows: Vec<Row>,
        #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Vec::is_empty"))]
        pub(crate) broken_nodes: Vec<BrokenNode>,
        #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Vec::is_empty"))]
        last_owners: Vec<LastOwner>,
    }

    pub(crate) struct Pool {
        pub(crate) pool: PoolKind,
        pub(crate) total: u32,
        #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Option::is_none"))]
        counters: Option<PoolCounters>,
        pub(crate) free: Vec<u32>,
    }

    #[derive(Default)]
    #[cfg_attr(feature = "serde", serde(default))]
    struct PoolCounters {
        available: Option<u32>,
        evictable: Option<u32>,
        protected: Option<u32>,
        session_held: Option<u32>,
        uncached: Option<u32>,
        deferred: Option<u32>,
    }

    pub(crate) struct Held {
        pub(crate) owner: Owner,
        pub(crate) pool: PoolKind,
        #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Vec::is_empty"))]
        pub(crate) shared: Vec<u32>,
        #[cfg_attr(feature = "serde", serde(default))]
        pub(crate) pages: Vec<u32>,
    }

    pub(crate) struct Node {
        pub(crate) node: u64,
        pub(crate) pool: PoolKind,
        #[cfg_attr(feature = "serde", serde(default))]
        pub(crate) locks: u32,
        pub(crate) pages: Vec<u32>,
    }

    pub(crate) struct Row {
        pub(crate) owner: Owner,
        row: u32,
        committed: u32,
        allocated: u32,
        width: u32,
    }

    pub(crate) struct BrokenNode {
        pub(crate) node: u64,
        pub(crate) what: String,
    }

    struct LastOwner {
        pool: PoolKind,
        id: u32,
        owner: Owner,
    }
}

impl Row {
    pub(crate) fn lengths(&self) -> RowUse {
        let Self { row, committed, allocated, width, .. } = *self;
        RowUse { row, committed, allocated, width }
    }
}

/// Ids that one holder, or the free list, keeps from everyone else.
pub(crate) struct Claim<'a> {
    pub(crate) term: Term,
    pub(crate) owner: Option<Owner>,
    pub(crate) locks: u32,
    pub(crate) ids: &'a [u32],
}

impl Listing {
    pub(crate) fn of(holdings: &dyn Holdings) -> Self {
        let mut recorder = Recorder::default();
        holdings.list(&mut recorder);
        Self { version: Snapshot::VERSION, ..recorder.listing }
    }

    pub(crate) fn claims<'a>(&'a self, pool: &'a Pool) -> impl Iterator<Item = Claim<'a>> {
        let free = Claim { term: Term::Available, owner: None, locks: 0, ids: &pool.free };
        let owned = self.owners.iter().filter(|held| held.pool == pool.pool).map(|held| Claim {
            term: held.owner.term(),
            owner: Some(held.owner),
            locks: 0,
            ids: &held.pages,
        });
        let cached = self.cached.iter().filter(|node| node.pool == pool.pool).map(|node| Claim {
            term: Term::of_cached(node.locks),
            owner: Some(Owner::CacheNode(node.node)),
            locks: node.locks,
            ids: &node.pages,
        });
        std::iter::once(free).chain(owned).chain(cached)
    }

    /// The pool's counters, with a recount in place of any that were left out.
    pub(crate) fn figures(&self, pool: &Pool) -> PoolFigures {
        let mut terms = [0u32; 6];
        for claim in self.claims(pool) {
            let count = u32::try_from(claim.ids.len()).unwrap_or(u32::MAX);
            terms[claim.term as usize] = terms[claim.term as usize].saturating_add(count);
        }
        if let Some(given) = &pool.counters {
            let PoolCounters { available, evictable, protected, session_held, uncached, deferred } =
                *given;
            let given = [available, evictable, protected, session_held, uncached, deferred];
            terms = std::array::from_fn(|term| given[term].unwrap_or(terms[term]));
        }
        PoolFigures::from_terms(pool.pool, pool.total, terms)
    }
}

#[derive(Default)]
struct Recorder {
    listing: Listing,
    /// Where each owner's entry is, so that its lists stay together and in order.
    entries: std::collections::HashMap<(PoolKind, Owner), usize>,
}

impl Recorder {
    /// A pool that was never declared has no ids, so all that are listed are out of range.
    fn entry(&mut self, pool: PoolKind) -> &mut Pool {
        let pools = &mut self.listing.pools;
        let at = pools.iter().position(|entry| entry.pool == pool).unwrap_or_else(|| {
            pools.push(Pool { pool, total: 0, counters: None, free: Vec::new() });
            pools.len() - 1
        });
        &mut pools[at]
    }

    fn held(&mut self, pool: PoolKind, owner: Owner) -> &mut Held {
        self.entry(pool);
        let owners = &mut self.listing.owners;
        let at = *self.entries.entry((pool, owner)).or_insert_with(|| {
            owners.push(Held { owner, pool, shared: Vec::new(), pages: Vec::new() });
            owners.len() - 1
        });
        &mut owners[at]
    }
}

impl Ledger for Recorder {
    fn pool(&mut self, figures: &PoolFigures) {
        let [available, evictable, protected, session_held, uncached, deferred] =
            figures.terms().map(Some);
        let entry = self.entry(figures.pool);
        entry.total = figures.total;
        entry.counters = Some(PoolCounters {
            available,
            evictable,
            protected,
            session_held,
            uncached,
            deferred,
        });
    }

    fn free(&mut self, pool: PoolKind, ids: &[u32]) {
        self.entry(pool).free.extend_from_slice(ids);
    }

    fn owned(&mut self, pool: PoolKind, owner: Owner, ids: &[u32]) {
        if !ids.is_empty() {
            self.held(pool, owner).pages.extend_from_slice(ids);
        }
    }

    fn cached(&mut self, pool: PoolKind, node: u64, locks: u32, ids: &[u32]) {
        if !ids.is_empty() {
            self.entry(pool);
            self.listing.cached.push(Node { node, pool, locks, pages: ids.to_vec() });
        }
    }

    fn borrowed(&mut self, pool: PoolKind, owner: Owner, ids: &[u32]) {
        if !ids.is_empty() {
            self.held(pool, owner).shared.extend_from_slice(ids);
        }
    }

    fn row(&mut self, owner: Owner, RowUse { row, committed, allocated, width }: RowUse) {
        self.listing.rows.push(Row { owner, row, committed, allocated, width });
    }

    fn broken_tree(&mut self, node: u64, what: &str) {
        self.listing.broken_nodes.push(BrokenNode { node, what: what.to_owned() });
    }
}

/// Why a saved state cannot be audited.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum SnapshotError {
    /// The file follows another version of the format.
    #[error("snapshot version {0} is not supported; this build reads version {v}", v = Snapshot::VERSION)]
    Version(u32),
    /// With no pool there is nothing to audit, and a pass would mean nothing.
    #[error("the snapshot declares no pool")]
    NoPools,
    /// A pool is over [`Snapshot::MAX_IDS`].
    #[error("the {0} pool's total of {1} is over the limit of {most}", most = Snapshot::MAX_IDS)]
    TooLarge(PoolKind, u32),
    /// A pool is declared more than once.
    #[error("the {0} pool is declared twice")]
    Repeated(PoolKind),
    /// Ids are listed for a pool that is not declared.
    #[error("{1} lists ids of the {0} pool, which is not declared under `pools`")]
    Undeclared(PoolKind, Owner),
}

/// A copy of an engine's holdings that can be saved, and audited later or elsewhere.
///
/// Deserializing one runs [`validate`](Self::validate).
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(try_from = "Listing"))]
pub struct Snapshot(Listing);

impl Snapshot {
    /// The version of the format that this build writes and reads.
    pub const VERSION: u32 = 1;
    /// The largest pool that a saved snapshot may declare.
    pub const MAX_IDS: u32 = 1 << 26;

    /// Copies `holdings`, and the last owners of any lost or doubly freed ids.
    pub fn take(holdings: &impl Holdings, step: u64) -> Self {
        let listing = Listing::of(holdings);
        let mut last_owners = Vec::new();
        diagnose(&listing, &[], &mut |pool, id| {
            let owner = holdings.last_owner(pool, id)?;
            last_owners.push(LastOwner { pool, id, owner });
            Some(owner)
        });
        Self::indexed(Listing { step, last_owners, ..listing })
    }

    fn indexed(mut listing: Listing) -> Self {
        listing.last_owners.sort_by_key(|last| (last.pool, last.id));
        Self(listing)
    }

    /// The step at which it was taken.
    pub fn step(&self) -> u64 {
        self.0.step
    }

    /// Each pool's counters, with a recount in place of any that the snapshot leaves out.
    pub fn pools(&self) -> impl Iterator<Item = PoolFigures> {
        self.0.pools.iter().map(|pool| self.0.figures(pool))
    }

    /// Whether the snapshot is well formed. Faults in the state that it records are the audit's
    /// business, and pass here.
    pub fn validate(&self) -> Result<(), SnapshotError> {
        let listing = &self.0;
        if listing.version != Self::VERSION {
            return Err(SnapshotError::Version(listing.version));
        }
        if listing.pools.is_empty() {
            return Err(SnapshotError::NoPools);
        }
        let mut declared = [false; PoolKind::ALL.len()];
        for &Pool { pool, total, .. } in &listing.pools {
            if total > Self::MAX_IDS {
                return Err(SnapshotError::TooLarge(pool, total));
            }
            if std::mem::replace(&mut declared[pool as usize], true) {
                return Err(SnapshotError::Repeated(pool));
            }
        }
        let owners = listing.owners.iter().map(|held| (held.pool, held.owner));
        let nodes = listing.cached.iter().map(|node| (node.pool, Owner::CacheNode(node.node)));
        match owners.chain(nodes).find(|&(pool, _)| !declared[pool as usize]) {
            Some((pool, owner)) => Err(SnapshotError::Undeclared(pool, owner)),
            None => Ok(()),
        }
    }
}

impl TryFrom<Listing> for Snapshot {
    type Error = SnapshotError;

    fn try_from(listing: Listing) -> Result<Self, SnapshotError> {
        let snapshot = Self::indexed(listing);
        snapshot.validate().map(|()| snapshot)
    }
}

impl Holdings for Snapshot {
    fn list(&self, ledger: &mut dyn Ledger) {
        let listing = &self.0;
        self.pools().for_each(|figures| ledger.pool(&figures));
        listing.pools.iter().for_each(|pool| ledger.free(pool.pool, &pool.free));
        for node in &listing.cached {
            ledger.cached(node.pool, node.node, node.locks, &node.pages);
        }
        for held in &listing.owners {
            ledger.borrowed(held.pool, held.owner, &held.shared);
            ledger.owned(held.pool, held.owner, &held.pages);
        }
        listing.rows.iter().for_each(|row| ledger.row(row.owner, row.lengths()));
        listing.broken_nodes.iter().for_each(|node| ledger.broken_tree(node.node, &node.what));
    }

    fn last_owner(&self, pool: PoolKind, id: u32) -> Option<Owner> {
        let known = &self.0.last_owners;
        let at = known.binary_search_by_key(&(pool, id), |last| (last.pool, last.id)).ok()?;
        Some(known[at].owner)
    }
}
