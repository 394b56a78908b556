//! Adds, changes, splits and removes nodes, keeping counters, edges and candidates in step.

use std::{hash::BuildHasher, mem};

use batchloom_pool_alloc::PageCount;

use super::{
    RadixCache,
    node::{Edge, Node, NodeId, Part},
};
use crate::{Namespace, Pools, Rank, Token, Totals, hash::stable_hash, pools::sure};

/// The counter that a component of `node` is part of, and the size of its share.
#[inline]
fn share<'t>(totals: &'t mut Totals, node: &Node, part: Part) -> (&'t mut u32, u32) {
    let (pool, ids) = node.ids(part);
    let counters = if node.locks[part] > 0 { &mut totals.protected } else { &mut totals.evictable };
    (&mut counters[pool], ids.len() as u32)
}

impl<S: BuildHasher> RadixCache<S> {
    pub(super) fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Every change to a node's ids, locks or children goes through here.
    #[inline]
    pub(super) fn edit<T>(&mut self, id: NodeId, change: impl FnOnce(&mut Node) -> T) -> T {
        self.for_parts(|cache, part| cache.discount(id, part));
        let result = change(&mut self.nodes[id]);
        self.register(id);
        result
    }

    /// Visits the components that the layout can have. Most models have only pages, and that call
    /// is kept apart so that it compiles to a few instructions.
    #[inline(always)]
    fn for_parts(&mut self, visit: impl Fn(&mut Self, Part)) {
        visit(self, Part::Pages);
        if self.layout.is_hybrid() {
            [Part::Window, Part::State].into_iter().for_each(|part| visit(self, part));
        }
    }

    #[inline(always)]
    fn discount(&mut self, id: NodeId, part: Part) {
        let (total, share) = share(&mut self.totals, &self.nodes[id], part);
        *total -= share;
    }

    #[inline]
    fn register(&mut self, id: NodeId) {
        self.for_parts(
            #[inline(always)]
            |cache, part| cache.register_part(id, part),
        );
    }

    #[inline(always)]
    fn register_part(&mut self, id: NodeId, part: Part) {
        let node = &self.nodes[id];
        let (total, share) = share(&mut self.totals, node, part);
        *total += share;
        // Among equally old windows and states, the shallowest saves the least work.
        let rank = node.is_candidate(part).then(|| match part {
            Part::Pages => self.policy.rank(&node.usage),
            Part::Window => Rank(node.window_used, node.end.into()),
            Part::State => Rank(node.state_used, node.end.into()),
        });
        self.candidates[part].set(id, rank.map(|rank| (node.usage.class, rank)));
    }

    pub(super) fn root(&mut self, namespace: &Namespace) -> NodeId {
        if let Some(&root) = self.roots.get(namespace) {
            return root;
        }
        let hash = stable_hash(namespace);
        let root = Node { hash, namespace: Some(Box::new(namespace.clone())), ..Node::default() };
        let root = self.nodes.insert(root);
        self.roots.insert(namespace.clone(), root);
        root
    }

    /// The roots that lookups can reach, in an order that does not depend on the hasher.
    pub(super) fn live_roots(&self) -> Vec<NodeId> {
        let mut roots = Vec::from_iter(self.roots.values().copied());
        roots.sort_unstable();
        roots
    }

    pub(super) fn add_child(&mut self, parent: NodeId, node: Node) -> NodeId {
        for above in node.salt.into_iter().chain([parent]) {
            self.edit(above, |above| above.children += 1);
        }
        let id = self.nodes.insert(node);
        self.link(parent, id);
        self.register(id);
        id
    }

    fn link(&mut self, parent: NodeId, id: NodeId) {
        let node = &self.nodes[id];
        let hash = self.edge_hash(parent, &node.tokens, node.media.iter(), node.salt);
        let node = &mut self.nodes[id];
        (node.parent, node.hash) = (Some(parent), hash);
        let edge = Edge { child: id, hash: hash as u32 };
        self.edges.insert_unique(hash, edge, |edge| Edge::widen(edge.hash));
        self.families.attach(parent, id);
        node.salt.into_iter().for_each(|root| self.salted.attach(root, id));
    }

    fn unlink(&mut self, id: NodeId) {
        let node = &self.nodes[id];
        if let Ok(edge) = self.edges.find_entry(node.hash, |edge| edge.child == id) {
            edge.remove();
        }
        node.parent.into_iter().for_each(|parent| self.families.detach(parent, id));
        node.salt.into_iter().for_each(|root| self.salted.detach(root, id));
    }

    /// The node that ends at `depth`, which lies inside `id` or at its end.
    ///
    /// A split leaves the lower half under the old id, so locks and children stay valid.
    pub(super) fn cut_at(&mut self, id: NodeId, depth: u32) -> NodeId {
        let node = &self.nodes[id];
        let (Some(parent), true) = (node.parent, depth < node.end) else {
            return id;
        };
        let keep = depth - node.start();
        let (offset, key_len) = (self.offset(keep), self.key_len(keep));
        self.unlink(id);
        let upper = self.edit(id, |lower| {
            let rest = lower.tokens[offset..].to_vec();
            let mut tokens = mem::replace(&mut lower.tokens, rest);
            tokens.truncate(key_len);
            let pages = lower.pages.split_front(PageCount(keep));
            let window =
                lower.window.split_front(lower.window.len().saturating_sub(lower.pages.len()));
            let mut locks = lower.locks;
            locks[Part::State] = 0;
            let mut upper = Node {
                children: 1,
                end: depth,
                tokens,
                media: mem::take(&mut lower.media),
                salt: lower.salt.take(),
                pages,
                reported: lower.reported.drain(..lower.reported.len().min(keep as usize)).collect(),
                window,
                locks,
                usage: lower.usage,
                window_used: lower.window_used,
                stale: lower.stale,
                ..Node::default()
            };
            compact(&mut upper);
            upper
        });
        let upper = self.nodes.insert(upper);
        self.link(parent, upper);
        self.register(upper);
        self.link(upper, id);
        upper
    }

    /// Frees a leaf or an empty root, and returns its parent.
    pub(super) fn remove(&mut self, id: NodeId, pools: &mut Pools) -> Option<NodeId> {
        self.for_parts(|cache, part| {
            cache.discount(id, part);
            cache.candidates[part].set(id, None);
        });
        self.unlink(id);
        self.report_removed(id, 0);
        let node = self.nodes.remove(id)?;
        if let Some(namespace) = node.namespace {
            self.roots.remove(&*namespace);
        }
        sure(pools.full.free(node.pages));
        sure(pools.window.free(node.window));
        if let Some(saved) = node.state {
            pools.free_saved(saved);
        }
        if let Some(root) = node.salt {
            self.edit(root, |root| root.children -= 1);
            self.prune(root, pools);
        }
        node.parent.inspect(|&parent| self.edit(parent, |parent| parent.children -= 1))
    }
}

/// Returns a shrunken node's spare heap memory, unless that is about as small as the node itself.
pub(super) fn compact(node: &mut Node) {
    if node.tokens.capacity() * size_of::<Token>() <= 2 * size_of::<Node>() {
        return;
    }
    if node.tokens.len() < node.tokens.capacity() / 8 * 7 {
        node.tokens.shrink_to_fit();
    }
    if node.reported.len() < node.reported.capacity() / 2 {
        node.reported.shrink_to_fit();
    }
    node.pages.compact();
    node.window.compact();
}
