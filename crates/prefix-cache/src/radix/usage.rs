//! Tells the eviction policy what a request used.

use std::hash::BuildHasher;

use super::{RadixCache, node::NodeId};
use crate::Visit;

impl<S: BuildHasher> RadixCache<S> {
    /// The path to `end` is locked, so none of its pages is a candidate whose rank could change.
    pub(super) fn note_use(&mut self, end: NodeId, priority: Option<i32>) {
        let mut next = Some(end);
        while let Some(id) = next {
            let node = &mut self.nodes[id];
            node.usage.hits = node.usage.hits.saturating_add(1);
            node.usage.priority = node.usage.priority.max(priority);
            next = node.parent;
            self.trail.extend(next.map(|_| id));
        }
        self.classify_trail();
        self.trail.clear();
    }

    /// A match has split `id` off, and ended above it.
    pub(super) fn note_left_behind(&mut self, id: NodeId) {
        let rest = self.offset(self.nodes[id].start())..self.offset(self.nodes[id].end);
        if let Some(class) = self.policy.learner().and_then(|learner| learner.reclassify(rest)) {
            self.set_class(id, class);
        }
    }

    fn classify_trail(&mut self) {
        if !self.policy.learner().is_some_and(|learner| learner.is_active()) {
            return;
        }
        let page = self.layout.page.get() as usize;
        let visit = |&id: &NodeId| {
            let node = &self.nodes[id];
            let context = self.nodes.context(node);
            let tokens = &node.tokens[..node.len() as usize * page];
            Visit { tokens, context, hits: node.usage.hits, class: node.usage.class, tail: None }
        };
        let mut path: Vec<_> = self.trail.iter().rev().map(visit).collect();
        if let Some(learner) = self.policy.learner() {
            learner.classify(self.clock, &mut path);
        }

        self.verdicts.extend(path.into_iter().rev().map(|visit| (visit.class, visit.tail)));
        while let Some((mut id, (class, tail))) = self.trail.pop().zip(self.verdicts.pop()) {
            let node = &self.nodes[id];
            // Half of a node has no state or window of its own, so it could not outlive the other.
            let can_split = !self.layout.is_hybrid();
            if let Some((offset, tail_class)) = tail
                && can_split
                && let keep = offset.div_ceil(page)
                && (1..node.len() as usize).contains(&keep)
            {
                let upper = self.cut_at(id, node.start() + keep as u32);
                self.set_class(id, tail_class);
                id = upper;
            }
            self.set_class(id, class);
        }
    }

    fn set_class(&mut self, id: NodeId, class: u8) {
        if self.nodes[id].usage.class != class {
            self.edit(id, |node| node.usage.class = class);
        }
    }
}
