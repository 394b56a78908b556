//! A min-heap of nodes in which any node can be re-ranked or removed in logarithmic time.

use super::node::NodeId;
use crate::Rank;

const ABSENT: u32 = u32::MAX;

#[derive(Debug, Default)]
pub(super) struct Heap {
    /// The node breaks ties, so the order is the same in every process.
    entries: Vec<(Rank, NodeId)>,
    /// Each node's index in `entries`.
    places: Vec<u32>,
    #[cfg(test)]
    pub(super) moves: usize,
}

impl Heap {
    pub(super) fn first(&self) -> Option<NodeId> {
        self.entries.first().map(|&(_, node)| node)
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    fn place(&self, node: NodeId) -> Option<usize> {
        self.places.get(node.index()).filter(|&&at| at != ABSENT).map(|&at| at as usize)
    }

    pub(super) fn contains(&self, node: NodeId) -> bool {
        self.place(node).is_some_and(|at| self.entries.get(at).is_some_and(|entry| entry.1 == node))
    }

    pub(super) fn is_ordered(&self) -> bool {
        (1..self.len()).all(|at| self.entries[(at - 1) / 2] <= self.entries[at])
    }

    /// Adds, re-ranks or, for `None`, removes `node`.
    #[inline]
    pub(super) fn set(&mut self, node: NodeId, rank: Option<Rank>) {
        match (self.place(node), rank) {
            (None, None) => {}
            (Some(at), Some(rank)) => self.settle(at, (rank, node)),
            (None, Some(rank)) => {
                if self.places.len() <= node.index() {
                    self.places.resize(node.index() + 1, ABSENT);
                }
                self.entries.push((rank, node));
                self.settle(self.len() - 1, (rank, node));
            }
            (Some(at), None) => {
                self.places[node.index()] = ABSENT;
                if let Some(last) = self.entries.pop().filter(|_| at < self.len()) {
                    self.settle(at, last);
                }
            }
        }
    }

    /// Moves the hole at `at` to where `entry` belongs, and fills it.
    fn settle(&mut self, mut at: usize, entry: (Rank, NodeId)) {
        while at > 0 && entry < self.entries[(at - 1) / 2] {
            self.put(at, self.entries[(at - 1) / 2]);
            at = (at - 1) / 2;
        }
        loop {
            let mut child = 2 * at + 1;
            if child + 1 < self.len() && self.entries[child + 1] < self.entries[child] {
                child += 1;
            }
            match self.entries.get(child) {
                Some(&lower) if lower < entry => self.put(at, lower),
                _ => return self.put(at, entry),
            }
            at = child;
        }
    }

    #[inline]
    fn put(&mut self, at: usize, entry: (Rank, NodeId)) {
        #[cfg(test)]
        {
            self.moves += 1;
        }
        self.entries[at] = entry;
        self.places[entry.1.index()] = at as u32;
    }
}
