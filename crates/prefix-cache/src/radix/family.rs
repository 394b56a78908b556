//! Lists each node's children, so that invalidation visits only what it removes.

use std::iter;

use super::node::NodeId;

/// Doubly linked lists, by node. They are kept out of the nodes so that they stay in the CPU's cache.
#[derive(Debug, Default)]
pub(super) struct Families(Vec<Links>);

#[derive(Debug, Clone, Copy, Default)]
struct Links {
    youngest_child: Option<NodeId>,
    older: Option<NodeId>,
    younger: Option<NodeId>,
}

impl Families {
    #[inline]
    pub(super) fn attach(&mut self, parent: NodeId, child: NodeId) {
        let needed = parent.max(child).index() + 1;
        if self.0.len() < needed {
            self.0.resize(needed, Links::default());
        }
        let older = self.0[parent.index()].youngest_child.replace(child);
        let links = &mut self.0[child.index()];
        (links.older, links.younger) = (older, None);
        if let Some(older) = older {
            self.0[older.index()].younger = Some(child);
        }
    }

    #[inline]
    pub(super) fn detach(&mut self, parent: NodeId, child: NodeId) {
        let Links { older, younger, .. } = self.0[child.index()];
        match younger {
            Some(younger) => self.0[younger.index()].older = older,
            None => self.0[parent.index()].youngest_child = older,
        }
        if let Some(older) = older {
            self.0[older.index()].younger = younger;
        }
    }

    pub(super) fn children(&self, parent: NodeId) -> impl Iterator<Item = NodeId> {
        let youngest = self.0.get(parent.index()).and_then(|links| links.youngest_child);
        iter::successors(youngest, |child| self.0[child.index()].older)
    }
}
