//! The tree's check of its own shape. The audit recounts ids, locks and counters from the listing.

use std::hash::BuildHasher;

use super::{
    RadixCache,
    node::{Node, NodeId, Part, PerPart},
};
use crate::BrokenTree;

impl<S: BuildHasher> RadixCache<S> {
    pub(super) fn check_structure(&self) -> Result<(), BrokenTree> {
        let require = |id: NodeId, holds, what| match holds {
            true => Ok(()),
            false => Err(BrokenTree { node: id.0, what }),
        };
        // For each node, its children and the path locks that pass through them.
        let mut below = vec![(0u32, 0u64); self.nodes.bound()];
        let mut eligible = PerPart::<usize>::default();
        let mut edges = Vec::with_capacity(self.nodes.bound());
        for (id, node) in self.nodes.iter() {
            self.fault_in(id, node).map_or(Ok(()), |what| require(id, false, what))?;
            Part::ALL.into_iter().for_each(|it| eligible[it] += usize::from(node.is_candidate(it)));
            node.salt.into_iter().for_each(|root| below[root.index()].0 += 1);
            if let Some(parent) = node.parent {
                below[parent.index()].0 += 1;
                below[parent.index()].1 += u64::from(node.locks[Part::Pages]);
                edges.push((id, node, parent));
            }
        }
        self.check_edges(&edges)?;
        for (id, node) in self.nodes.iter() {
            let (children, locks) = below[id.index()];
            require(id, children == node.children, "its count of children is wrong")?;
            let listed = self.families.children(id).chain(self.salted.children(id));
            let listed = listed.take(children as usize + 1).count() == children as usize;
            require(id, listed, "its list of children is wrong")?;
            let covered = locks <= node.locks[Part::Pages].into();
            require(id, covered, "it has fewer locks than its children")?;
        }
        for part in Part::ALL {
            let first = self.candidates[part].first(&[]);
            let sound = self.candidates[part].count() == Some(eligible[part]);
            require(first.unwrap_or(NodeId(0)), sound, "the eviction order is corrupt")?;
        }
        Ok(())
    }

    /// In a large tree, each node's tokens and its edge miss the CPU's caches. Short loops let many
    /// of those misses overlap.
    fn check_edges(&self, edges: &[(NodeId, &Node, NodeId)]) -> Result<(), BrokenTree> {
        const TOKENS_PER_LINE: usize = 16;
        let lost = edges.chunks(64).find_map(|edges| {
            for (_, node, _) in edges {
                let first_page = node.tokens[..self.key_len(1)].iter().step_by(TOKENS_PER_LINE);
                std::hint::black_box(first_page.fold(0, |any, token| any | token));
            }
            let unfiled = |&&(id, node, _): &&(_, &Node, _)| {
                self.edges.find(node.hash, |edge| edge.child == id).is_none()
            };
            let misfiled = |&&(_, node, parent): &&(_, &Node, _)| {
                self.edge_hash(parent, &node.tokens, node.media.iter(), node.salt) != node.hash
            };
            edges.iter().find(unfiled).or_else(|| edges.iter().find(misfiled))
        });
        let what = "its parent cannot find it by its first page";
        lost.map_or(Ok(()), |(id, ..)| Err(BrokenTree { node: id.0, what }))
    }

    fn fault_in(&self, id: NodeId, node: &Node) -> Option<&'static str> {
        if Part::ALL.iter().any(|&part| {
            node.is_candidate(part).then_some(node.usage.class)
                != self.candidates[part].class_of(id)
        }) {
            return Some("its place among the eviction candidates is wrong");
        }
        let Some(parent_id) = node.parent else {
            let filed = node.namespace.as_deref().and_then(|namespace| self.roots.get(namespace));
            let sound =
                node.end == 0 && node.pages.is_empty() && node.stale != (filed == Some(&id));
            return (!sound).then_some("it is not a proper root");
        };
        let Some(parent) = self.nodes.get(parent_id) else {
            return Some("its parent does not exist");
        };
        if node.pages.is_empty() || node.tokens.len() != self.key_len(node.len()) {
            return Some("its tokens are not a whole number of pages, one or more");
        }
        if node.salt.is_some_and(|root| self.nodes.get(root).is_none_or(|it| it.end > 0)) {
            Some("its salt has no root")
        } else if parent.end + node.len() != node.end
            || self.inherits_staleness(parent_id, node) != node.stale
        {
            Some("it does not continue its parent")
        } else if node.window.len() > node.pages.len() {
            Some("it has more window pages than pages")
        } else if node.locks[Part::Window] > 0 && node.window.len() < node.pages.len() {
            Some("its locked window has a tombstone")
        } else if node.locks[Part::State] > 0 && node.state.is_none() {
            Some("its locked state is gone")
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use batchloom_pool_alloc::{Held, PageCount, PageSize};

    use super::*;
    use crate::{Eviction, Key, Layout, Offer, Pools, PrefixCache};

    #[test]
    fn a_root_that_has_a_depth_or_that_lookups_miss_is_named() {
        let cases: [fn(&mut Node); 3] =
            [|root| root.end = 1, |root| root.stale = true, |root| root.namespace = None];
        for damage in cases {
            let layout = Layout::new(PageSize::new(2).unwrap());
            let mut cache = RadixCache::new(layout, Eviction::Lru.policy());
            let prefix = cache.lock(Key::new(&[]), PageCount(0));
            damage(&mut cache.nodes[NodeId(prefix.path.node)]);
            assert_eq!(cache.verify().unwrap_err().what, "it is not a proper root");
        }
    }

    #[test]
    fn each_kind_of_damage_is_named() {
        type Damage = fn(&mut Node);
        let cases: [(Damage, &str); 8] = [
            (|node| node.tokens[0] = 9, "cannot find it"),
            (|node| node.tokens.push(9), "whole number of pages"),
            (|node| node.parent = Some(NodeId(77)), "parent does not exist"),
            (|node| node.end += 1, "does not continue"),
            (|node| node.children += 1, "count of children"),
            (|node| node.locks[Part::Pages] += 1, "fewer locks"),
            (|node| node.locks[Part::Pages] = 0, "eviction candidates"),
            (|node| node.locks[Part::State] = 1, "locked state"),
        ];
        for (damage, expected) in cases {
            let layout = Layout::new(PageSize::new(2).unwrap());
            let mut cache = RadixCache::new(layout, Eviction::Lru.policy());
            let key = Key::new(&[1, 2, 3, 4]);
            let mut prefix = cache.lock(key, PageCount(0));
            let pages = &mut Pools::new(PageCount(2)).full.alloc(PageCount(2)).unwrap();
            let (window, states) = (&mut Held::new(), &mut Vec::new());
            let _ =
                cache.insert(&mut prefix, key, Offer { end: PageCount(2), pages, window, states });
            assert_eq!(cache.verify(), Ok(()));

            damage(&mut cache.nodes[NodeId(prefix.path.node)]);
            let what = cache.verify().unwrap_err().what;
            assert!(what.contains(expected), "{what:?} should mention {expected:?}");
        }
    }
}
