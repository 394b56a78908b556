//! A min-heap of nodes for each class. Any node can be re-ranked or removed in logarithmic time.

use super::node::NodeId;
use crate::Rank;

/// The node breaks ties, so the order is the same in every process.
type Entry = (Rank, NodeId);

/// Classes are kept apart so that a change of their graces moves nothing.
#[derive(Debug, Default)]
pub(super) struct Candidates {
    heaps: Vec<Vec<Entry>>,
    /// Each node's class, and its index in that heap.
    places: Vec<Option<(u8, u32)>>,
    #[cfg(test)]
    pub(super) moves: usize,
}

impl Candidates {
    /// The node of the lowest rank, once each class has been given its grace.
    pub(super) fn first(&self, graces: &[u64]) -> Option<NodeId> {
        let heads = self.heaps.iter().enumerate().filter_map(|(class, heap)| {
            let &(Rank(first, second), node) = heap.first()?;
            Some((first.saturating_add(graces.get(class).copied().unwrap_or(0)), second, node))
        });
        heads.min().map(|(_, _, node)| node)
    }

    pub(super) fn len(&self) -> usize {
        self.heaps.iter().map(Vec::len).sum()
    }

    #[inline]
    fn place(&self, node: NodeId) -> Option<(u8, usize)> {
        self.places.get(node.index())?.map(|(class, at)| (class, at as usize))
    }

    pub(super) fn contains(&self, node: NodeId, class: u8) -> bool {
        let entry = |(_, at)| self.heaps.get(usize::from(class))?.get::<usize>(at);
        self.place(node).and_then(entry).is_some_and(|entry| entry.1 == node)
    }

    pub(super) fn is_ordered(&self) -> bool {
        self.heaps.iter().all(|heap| (1..heap.len()).all(|at| heap[(at - 1) / 2] <= heap[at]))
    }

    /// Adds, re-ranks or, for `None`, removes `node`.
    #[inline]
    pub(super) fn set(&mut self, node: NodeId, standing: Option<(u8, Rank)>) {
        match (self.place(node), standing) {
            (Some((was, at)), Some((class, rank))) if was == class => {
                self.settle(class, at, (rank, node));
            }
            (place, standing) => {
                place.into_iter().for_each(|(class, at)| self.remove(class, at));
                standing.into_iter().for_each(|(class, rank)| self.push(class, (rank, node)));
            }
        }
    }

    fn push(&mut self, class: u8, entry: Entry) {
        if self.places.len() <= entry.1.index() {
            self.places.resize(entry.1.index() + 1, None);
        }
        if self.heaps.len() <= class.into() {
            self.heaps.resize(usize::from(class) + 1, Vec::new());
        }
        let heap = &mut self.heaps[usize::from(class)];
        let at = heap.len();
        heap.push(entry);
        self.settle(class, at, entry);
    }

    fn remove(&mut self, class: u8, at: usize) {
        let heap = &mut self.heaps[usize::from(class)];
        self.places[heap.swap_remove(at).1.index()] = None;
        if let Some(&last) = heap.get(at) {
            self.settle(class, at, last);
        }
    }

    /// Moves the hole at `at` to where `entry` belongs, and fills it.
    fn settle(&mut self, class: u8, mut at: usize, entry: Entry) {
        let heap = &mut self.heaps[usize::from(class)][..];
        let mut put = |heap: &mut [Entry], at: usize, entry: Entry| {
            #[cfg(test)]
            {
                self.moves += 1;
            }
            heap[at] = entry;
            self.places[entry.1.index()] = Some((class, at as u32));
        };
        while at > 0 && entry < heap[(at - 1) / 2] {
            put(heap, at, heap[(at - 1) / 2]);
            at = (at - 1) / 2;
        }
        loop {
            let mut child = 2 * at + 1;
            if child + 1 < heap.len() && heap[child + 1] < heap[child] {
                child += 1;
            }
            match heap.get(child) {
                Some(&lower) if lower < entry => put(heap, at, lower),
                _ => return put(heap, at, entry),
            }
            at = child;
        }
    }
}
