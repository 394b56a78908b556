//! The radix tree. Each submodule adds one operation to [`RadixCache`].

mod candidates;
mod events;
mod evict;
mod family;
mod insert;
mod lock;
mod lookup;
mod node;
mod shape;
mod usage;
mod verify;

use std::{fmt, hash::BuildHasher};

use batchloom_pool_alloc::{PageCount, PoolId};
use hashbrown::{DefaultHashBuilder, HashMap, HashTable};

use self::{
    candidates::Candidates,
    family::Families,
    node::{Arena, Edge, NodeId, Part, PerPart},
};
use crate::{
    BrokenTree, Bundle, Event, EvictionPolicy, Holder, Key, Layout, Listing, Lock, Namespace,
    Offer, Pools, Prefix, PrefixCache, Totals,
};

/// One radix tree for KV pages, window pages and recurrent states.
///
/// The hasher only files nodes: it changes neither hits nor the order of eviction.
pub struct RadixCache<S = DefaultHashBuilder> {
    layout: Layout,
    policy: Box<dyn EvictionPolicy>,
    nodes: Arena,
    roots: HashMap<Namespace, NodeId, S>,
    /// Every node but the roots, by its parent and its first page.
    edges: HashTable<Edge>,
    families: Families,
    /// Under each salt's root, the nodes at which that salt begins part of the way down.
    salted: Families,
    /// What eviction may take, for each component.
    candidates: PerPart<Candidates>,
    totals: Totals,
    clock: u64,
    /// `None` while events are off.
    events: Option<Vec<Event>>,
    /// Scratch, for visiting a path from the top.
    trail: Vec<NodeId>,
    /// Scratch: the class and tail that the policy gave each node of `trail`.
    verdicts: Vec<(u8, Option<(usize, u8)>)>,
}

impl RadixCache {
    /// An empty cache.
    pub fn new(layout: Layout, policy: Box<dyn EvictionPolicy>) -> Self {
        Self::with_hasher(layout, policy, DefaultHashBuilder::default())
    }
}

impl<S: BuildHasher> RadixCache<S> {
    /// An empty cache that files its nodes with `hasher`.
    pub fn with_hasher(layout: Layout, policy: Box<dyn EvictionPolicy>, hasher: S) -> Self {
        Self {
            layout,
            policy,
            nodes: Arena::default(),
            roots: HashMap::with_hasher(hasher),
            edges: HashTable::new(),
            families: Families::default(),
            salted: Families::default(),
            candidates: PerPart::default(),
            totals: Totals::default(),
            clock: 0,
            events: None,
            trail: Vec::new(),
            verdicts: Vec::new(),
        }
    }
}

impl<S> fmt::Debug for RadixCache<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RadixCache")
            .field("layout", &self.layout)
            .field("policy", &self.policy)
            .field("totals", &self.totals)
            .finish_non_exhaustive()
    }
}

impl<S: BuildHasher + Send> PrefixCache for RadixCache<S> {
    fn layout(&self) -> Layout {
        self.layout
    }

    fn probe(&self, key: Key<'_>, limit: PageCount) -> PageCount {
        let (first, later) = self.namespaces(key);
        let Some(&root) = self.roots.get(&*first) else { return PageCount(0) };
        let salt = later.as_ref().and_then(|later| self.roots.get(&**later).copied());
        let limit = match (later, salt) {
            (Some(_), None) => limit.min(PageCount(self.salt_page(key))),
            _ => limit,
        };
        PageCount(self.longest_match(root, self.route(key, salt), limit).usable)
    }

    fn lock(&mut self, key: Key<'_>, limit: PageCount) -> Prefix {
        self.lock_match(key, limit)
    }

    fn insert(&mut self, prefix: &mut Prefix, key: Key<'_>, offer: Offer<'_>) -> Bundle {
        self.accept(prefix, key, offer)
    }

    fn record_use(&mut self, path: &Lock, priority: Option<i32>) {
        self.note_use(NodeId(path.node), priority);
    }

    fn locked_alone(&self, path: &Lock) -> PageCount {
        let nodes = self.nodes.upwards(NodeId(path.node)).map(|(_, node)| node);
        PageCount(
            nodes.take_while(|node| node.locks[Part::Pages] == 1).map(|node| node.len()).sum(),
        )
    }

    fn unlock(&mut self, lock: Lock, pools: &mut Pools) {
        let end = NodeId(lock.node);
        self.release(lock);
        self.prune(end, pools);
    }

    fn evict(&mut self, pool: PoolId, count: u32, pools: &mut Pools) {
        self.evict_from(pool, count, pools);
    }

    fn invalidate(&mut self, namespace: Option<&Namespace>, pools: &mut Pools) {
        self.make_stale(namespace, pools);
    }

    fn start_events(&mut self) -> bool {
        self.report_all();
        true
    }

    fn take_events(&mut self) -> Vec<Event> {
        self.events.as_mut().map(std::mem::take).unwrap_or_default()
    }

    fn totals(&self) -> Totals {
        self.totals
    }

    fn list(&self, visit: &mut Listing<'_>) {
        for (id, node) in self.nodes.iter() {
            for part in Part::ALL {
                let (pool, ids) = node.ids(part);
                if !ids.is_empty() {
                    visit(pool, Holder::Cache { node: id.0, locks: node.locks[part] }, ids);
                }
            }
        }
    }

    fn verify(&self) -> Result<(), BrokenTree> {
        self.check_structure()
    }

    #[cfg(feature = "faults")]
    fn corrupt_totals(&mut self) -> Option<&mut Totals> {
        Some(&mut self.totals)
    }
}
