//! Gives memory back: on demand, when it can no longer be hit, and on invalidation.

use std::{hash::BuildHasher, mem};

use batchloom_pool_alloc::{PageCount, PoolId};

use super::{
    RadixCache,
    node::{Node, NodeId, Part},
    shape::compact,
};
use crate::{Event, Namespace, Pools, pools::sure};

impl<S: BuildHasher> RadixCache<S> {
    pub(super) fn evict_from(&mut self, pool: PoolId, count: u32, pools: &mut Pools) {
        let Some(part) = Part::of(pool) else { return };
        let target = self.totals.evictable[pool].saturating_sub(count);
        let held = self.totals.evictable[PoolId::Full] + self.totals.protected[PoolId::Full];
        if let Some(learner) = self.policy.learner() {
            learner.note_pressure(PageCount(held), self.layout.page);
        }
        while let short @ PageCount(1..) =
            PageCount(self.totals.evictable[pool].saturating_sub(target))
            && let Some(id) = self.victim(part)
        {
            let next = match part {
                Part::Pages if short >= self.nodes[id].pages.len() => self.remove(id, pools),
                Part::Pages => Some(self.trim(id, short, pools)),
                // From the front: the last pages of a node are the ones that let a match end there.
                Part::Window => self.edit(id, |node| {
                    sure(pools.window.free_front(&mut node.window, short));
                    Some(id)
                }),
                Part::State => self.edit(id, |node| {
                    node.state.take().into_iter().for_each(|saved| pools.free_saved(saved));
                    Some(id)
                }),
            };
            if let Some(next) = next {
                self.prune(next, pools);
            }
        }
    }

    fn victim(&mut self, part: Part) -> Option<NodeId> {
        self.candidates[part].first(self.policy.learner().map_or(&[], |learner| learner.graces()))
    }

    /// Frees the last `count` pages of a leaf that has more.
    fn trim(&mut self, id: NodeId, count: PageCount, pools: &mut Pools) -> NodeId {
        let keep = self.nodes[id].pages.len() - count;
        let key_len = self.key_len(keep.0);
        self.report_removed(id, keep.0);
        self.edit(id, |node| {
            let keep_window = node.window.len().saturating_sub(count);
            sure(pools.full.truncate(&mut node.pages, keep));
            sure(pools.window.truncate(&mut node.window, keep_window));
            node.state.take().into_iter().for_each(|saved| pools.free_saved(saved));
            node.tokens.truncate(key_len);
            node.end -= count.0;
            compact(node);
        });
        id
    }

    /// Removes `id` and its ancestors for as long as they are leaves that no match can end in.
    pub(super) fn prune(&mut self, id: NodeId, pools: &mut Pools) {
        let mut next = Some(id);
        while let Some(id) =
            next.filter(|&id| self.nodes[id].is_loose_leaf() && self.is_dead_end(id))
        {
            next = self.remove(id, pools);
        }
    }

    /// If a match cannot end at the end of a node, it cannot end inside it either.
    fn is_dead_end(&self, id: NodeId) -> bool {
        let leaf = &self.nodes[id];
        let lacks_window = self.layout.window_pages().is_some_and(|window| {
            let from = leaf.end.saturating_sub(window.0);
            let mut nodes = self.nodes.upwards(id).take_while(|(_, node)| node.end > from);
            nodes.any(|(_, node)| node.end - node.window.len().0 > from.max(node.start()))
        });
        let lacks_state = self.layout.states.is_some() && leaf.state.is_none();
        leaf.stale || leaf.parent.is_none() || lacks_window || lacks_state
    }

    pub(super) fn inherits_staleness(&self, parent: NodeId, node: &Node) -> bool {
        node.salt.into_iter().chain([parent]).any(|above| self.nodes[above].stale)
    }

    pub(super) fn make_stale(&mut self, namespace: Option<&Namespace>, pools: &mut Pools) {
        let mut order = match namespace {
            Some(namespace) => Vec::from_iter(self.roots.get(&*namespace.salted()).copied()),
            None => self.live_roots(),
        };
        let reported = self.events.as_ref().map_or(0, Vec::len);
        let mut next = 0;
        while let Some(&id) = order.get(next) {
            next += 1;
            if let Some(namespace) = self.nodes[id].namespace.take() {
                self.roots.remove(&*namespace);
                self.nodes[id].stale = true;
            }
            let below = self.families.children(id).chain(self.salted.children(id));
            order.extend(below.filter(|&child| !mem::replace(&mut self.nodes[child].stale, true)));
        }
        for &id in order.iter().rev() {
            if self.nodes.get(id).is_some() {
                self.report_removed(id, 0);
                self.prune(id, pools);
            }
        }
        if let (Some(events), None) = (&mut self.events, namespace) {
            events.splice(reported.., [Event::Cleared]);
        }
    }
}

#[cfg(test)]
mod tests {
    use batchloom_pool_alloc::{Held, PageSize};

    use super::*;
    use crate::{Eviction, Key, Layout, Offer, PrefixCache};

    /// Heap entries moved to evict one page from `leaves` leaves.
    fn work_to_evict_one(leaves: u32) -> usize {
        let layout = Layout::new(PageSize::new(1).unwrap());
        let mut cache = RadixCache::new(layout, Eviction::Priority.policy());
        let mut pools = Pools::new(PageCount(leaves));
        for token in 0..leaves {
            let key = Key::new(std::slice::from_ref(&token));
            let mut prefix = cache.lock(key, PageCount(0));
            let pages = &mut pools.full.alloc(PageCount(1)).unwrap();
            let (window, states) = (&mut Held::new(), &mut Vec::new());
            let offer = Offer { end: PageCount(1), pages, window, states };
            assert!(cache.insert(&mut prefix, key, offer).counts().is_zero());
            // Falling ranks, so that the queue cannot take them.
            cache.record_use(&prefix.path, Some(-token.cast_signed()));
            cache.unlock(prefix.path, &mut pools);
        }
        let before = cache.candidates[Part::Pages].moves;
        cache.evict(PoolId::Full, 1, &mut pools);
        assert_eq!(pools.full.available(), PageCount(1));
        cache.candidates[Part::Pages].moves - before
    }

    #[test]
    fn f18_eviction_work_grows_logarithmically() {
        for leaves in [1_000u32, 100_000] {
            let work = work_to_evict_one(leaves);
            assert!((1..=leaves.ilog2() as usize + 1).contains(&work), "{work} for {leaves}");
        }
    }
}
