//! Takes a sequence's computed pages into the tree, and settles duplicates.

use std::{hash::BuildHasher, mem};

use batchloom_pool_alloc::{Full, Held, PageCount, Window};

use super::{
    RadixCache,
    lookup::Route,
    node::{Node, NodeId, Part},
};
use crate::{Bundle, Key, Lock, Offer, Prefix, Saved, Usage, pools::sure};

/// A split copies the rest of its node, so this bounds what a short prompt pays for a long one.
const MAX_NODE_TOKENS: u32 = 16 << 10;

impl<S: BuildHasher> RadixCache<S> {
    pub(super) fn accept(&mut self, prefix: &mut Prefix, key: Key<'_>, offer: Offer<'_>) -> Bundle {
        let taken = offer.end.saturating_sub(prefix.pages());
        self.clock += self.offset(taken.0) as u64;
        let now = self.tick();
        let uncomputed = offer.pages.len().saturating_sub(taken);
        let mut pages = offer.pages.split_front(taken);
        let window = offer.window.split_front(offer.window.len().saturating_sub(uncomputed));

        let route = self.route(key, prefix.salt.as_ref().map(|lock| NodeId(lock.node)));
        let duplicates = self.follow(&mut prefix.path, route, offer.end.0);
        let mut surplus = Bundle { full: pages.split_front(duplicates), ..Bundle::default() };
        self.grow(&mut prefix.path, route, pages, now);

        let end = NodeId(prefix.path.node);
        surplus.window = self.revive(end, window, now);
        for (at, saved) in offer.states.extract_if(.., |&mut (at, _)| at <= offer.end) {
            if let Some(refused) = self.attach(end, at, saved, now) {
                surplus.add_saved(refused);
            }
        }
        // A step in flight starts at or after the new end, so the new lock covers all it reads.
        let moved = self.lock_window(end);
        if let Some(old) = mem::replace(&mut prefix.window, moved) {
            self.release(old);
        }
        surplus
    }

    /// Extends `path` over the pages of `route` that the tree has already, and counts them.
    fn follow(&mut self, path: &mut Lock, route: Route<'_>, limit: u32) -> PageCount {
        let before = path.ids.len();
        while let Some((child, common)) = self.descend(NodeId(path.node), route, limit) {
            let child = self.cut_at(child, self.nodes[child].start() + common);
            self.extend_lock(path, Part::Pages, child);
        }
        PageCount((path.ids.len() - before) as u32)
    }

    /// Hangs `pages` below the end of `path`, in as few nodes as the key and length allow.
    fn grow(&mut self, path: &mut Lock, route: Route<'_>, mut pages: Held<Full>, now: u64) {
        let key = route.key;
        let longest = MAX_NODE_TOKENS.div_ceil(self.layout.page.get());
        while !pages.is_empty() {
            let parent = NodeId(path.node);
            let start = self.nodes[parent].end;
            let end = self.run_end(route, start, start + pages.len().0.min(longest));
            let mut node = Node {
                end,
                tokens: key.tokens[self.offset(start)..self.key_len(end)].to_vec(),
                media: self.media_in(key, start).cloned().collect(),
                salt: route.salt_at(start),
                pages: pages.split_front(PageCount(end - start)),
                usage: Usage { created: now, last_used: now, ..Usage::default() },
                ..Node::default()
            };
            node.stale = self.inherits_staleness(parent, &node);
            node.pages.compact();
            node.locks[Part::Pages] = 1;
            path.ids.extend_from_slice(node.pages.raw());
            path.node = self.add_child(parent, node).0;
            if self.events.is_some() {
                let namespace = key.namespace.at(self.layout.key_len(PageCount(end)));
                self.report_stored(NodeId(path.node), namespace);
            }
        }
    }

    /// Fills tombstones above `end` from `window`, which ends there, and returns the pages left over.
    fn revive(&mut self, end: NodeId, mut window: Held<Window>, now: u64) -> Held<Window> {
        let mut surplus = Held::new();
        let mut next = Some(end);
        while let Some(id) = next.filter(|_| !window.is_empty()) {
            next = self.edit(id, |node| {
                let mut offered = window.split_off(window.len().saturating_sub(node.pages.len()));
                let missing = offered.len().saturating_sub(node.window.len());
                sure(surplus.append(offered.split_off(missing)));
                sure(offered.append(mem::take(&mut node.window)));
                (node.window, node.window_used) = (offered, now);
                node.parent
            });
        }
        surplus
    }

    /// Puts `saved` exactly at depth `at` above `end`, or returns it if a state is there already.
    fn attach(&mut self, end: NodeId, at: PageCount, saved: Saved, now: u64) -> Option<Saved> {
        let Some((id, _)) = self.nodes.upwards(end).find(|(_, node)| node.start() < at.0) else {
            return Some(saved);
        };
        let id = self.cut_at(id, at.0);
        self.edit(id, |node| {
            node.state_used = now;
            if node.state.is_some() { Some(saved) } else { node.state.replace(saved) }
        })
    }
}
