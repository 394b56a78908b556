//! Takes and returns locks. A path lock covers every node up to the root, a window lock exactly the
//! window, and a state lock one node.

use std::hash::BuildHasher;

use batchloom_pool_alloc::{PageCount, PoolId};

use super::{
    RadixCache,
    node::{NodeId, Part},
};
use crate::{Key, Lock, Prefix};

impl<S: BuildHasher> RadixCache<S> {
    pub(super) fn lock_match(&mut self, key: Key<'_>, limit: PageCount) -> Prefix {
        let (first, later) = self.namespaces(key);
        let (root, salt) = (self.root(&first), later.map(|later| self.root(&later)));
        let found = self.longest_match(root, self.route(key, salt), limit);
        let end = self.cut_at(found.node, found.usable);
        if end != found.node {
            self.note_left_behind(found.node);
        }
        // The window first: it may split a node, which is simpler before the path is listed.
        let window = self.lock_window(end);

        self.trail.extend(self.nodes.upwards(end).map(|(id, _)| id));
        // The path will grow to the whole key.
        let room = key.tokens.len() / self.offset(1);
        let path = self.lock_trail(Part::Pages, PoolId::Full, end, room);
        let state = self.nodes[end].state.as_ref().map(|saved| saved.pool()).map(|pool| {
            self.trail.push(end);
            self.lock_trail(Part::State, pool, end, 1)
        });
        let salt = salt.map(|root| {
            self.trail.push(root);
            self.lock_trail(Part::Pages, PoolId::Full, root, 0)
        });
        Prefix { path, window, state, salt, branch: PageCount(found.matched) }
    }

    /// Locks the window pages that lead up to the end of `end`, at most one window of them.
    #[inline]
    pub(super) fn lock_window(&mut self, end: NodeId) -> Option<Lock> {
        let depth = self.nodes[end].end;
        let from = depth.saturating_sub(self.layout.window_pages()?.0);
        let mut id = end;
        loop {
            let node = &self.nodes[id];
            let (start, first) = (node.start(), from.max(node.end - node.window.len().0));
            let (Some(parent), true) = (node.parent, first < node.end) else { break };
            self.trail.push(id);
            if first > start {
                self.cut_at(id, first);
                break;
            }
            id = parent;
        }
        Some(self.lock_trail(Part::Window, PoolId::Window, end, (depth - from) as usize))
    }

    /// Locks one component of the nodes in `trail`, which lists them from the bottom up.
    fn lock_trail(&mut self, part: Part, pool: PoolId, end: NodeId, room: usize) -> Lock {
        let mut lock = Lock { pool, node: end.0, ids: Vec::with_capacity(room) };
        while let Some(id) = self.trail.pop() {
            self.extend_lock(&mut lock, part, id);
        }
        lock
    }

    /// Moves the end of `lock` down to the child `id`.
    pub(super) fn extend_lock(&mut self, lock: &mut Lock, part: Part, id: NodeId) {
        lock.node = id.0;
        self.edit(id, |node| {
            node.locks[part] += 1;
            lock.ids.extend_from_slice(node.ids(part).1);
        });
    }

    /// Undoes a lock, and marks what it covered as just used.
    pub(super) fn release(&mut self, lock: Lock) {
        let Some(part) = Part::of(lock.pool) else { return };
        let now = self.tick();
        let mut left = lock.ids.len();
        let mut next = Some(NodeId(lock.node));
        // A path lock also covers the root, which has no ids.
        while let Some(id) = next.filter(|_| left > 0 || part == Part::Pages) {
            next = self.edit(id, |node| {
                node.locks[part] -= 1;
                *match part {
                    Part::Pages => &mut node.usage.last_used,
                    Part::Window => &mut node.window_used,
                    Part::State => &mut node.state_used,
                } = now;
                left = left.saturating_sub(node.ids(part).1.len());
                node.parent
            });
        }
    }
}
