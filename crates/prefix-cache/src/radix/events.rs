//! Reports pages as they become matchable and cease to be.

use std::hash::BuildHasher;

use super::{RadixCache, node::NodeId};
use crate::{Event, Namespace, hash::stable_hash};

impl<S: BuildHasher> RadixCache<S> {
    /// Turns events on, or starts them afresh.
    pub(super) fn report_all(&mut self) {
        self.events = Some(vec![Event::Cleared]);
        // Each node waits with the root whose namespace it is in.
        let mut waiting = Vec::from_iter(self.live_roots().into_iter().map(|root| (root, root)));
        while let Some((id, root)) = waiting.pop() {
            let root = self.nodes[id].salt.unwrap_or(root);
            waiting.extend(self.families.children(id).map(|child| (child, root)));
            if let Some(namespace) = self.nodes[root].namespace.clone().filter(|_| root != id) {
                self.report_stored(id, *namespace);
            }
        }
    }

    pub(super) fn report_stored(&mut self, id: NodeId, namespace: Namespace) {
        let node = &self.nodes[id];
        if node.stale {
            return;
        }
        let parent = node.parent.and_then(|parent| self.nodes[parent].reported.last().copied());
        let mut chain = parent.unwrap_or(0) ^ self.nodes.context(node);
        let pages = node.tokens.windows(self.key_len(1)).step_by(self.offset(1));
        let hashes = Vec::from_iter(pages.map(|tokens| {
            chain = stable_hash((chain, tokens));
            chain
        }));
        let (tokens, media) = (node.tokens[..self.offset(node.len())].into(), node.media.to_vec());
        self.nodes[id].reported.clone_from(&hashes);
        if let Some(events) = &mut self.events {
            events.push(Event::Stored { hashes, parent, tokens, namespace, media });
        }
    }

    /// Reports all but the first `keep` pages of a node, unless that has been done.
    #[inline]
    pub(super) fn report_removed(&mut self, id: NodeId, keep: u32) {
        let Some(events) = &mut self.events else { return };
        let reported = &mut self.nodes[id].reported;
        if reported.len() > keep as usize {
            events.push(Event::Removed { hashes: reported.drain(keep as usize..).rev().collect() });
        }
    }
}
