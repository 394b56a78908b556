//! The nodes that may be evicted, in order of rank within each class.
//!
//! A node that has just been used usually outranks all others, and joins the back of a linked queue
//! in constant time. Any other goes into a min-heap, in logarithmic time.

use super::node::NodeId;
use crate::Rank;

/// The node breaks ties, so the order is the same in every process.
type Entry = (Rank, NodeId);

/// Classes are kept apart so that a change of their graces moves nothing.
#[derive(Debug, Default)]
pub(super) struct Candidates {
    classes: Vec<Class>,
    /// The classes that have a node, in any order.
    occupied: Vec<u8>,
    /// By node.
    seats: Vec<Option<Seat>>,
    #[cfg(test)]
    pub(super) moves: usize,
}

#[derive(Debug, Clone, Default)]
struct Class {
    /// The queue's first and last entries.
    front: Option<Entry>,
    back: Option<Entry>,
    heap: Vec<Entry>,
}

#[derive(Debug, Clone, Copy)]
struct Seat {
    rank: Rank,
    class: u8,
    /// Its index in the heap, unless it is queued.
    heaped: Option<u32>,
    /// Its neighbours in the queue. At an end, it is its own.
    ahead: NodeId,
    behind: NodeId,
}

impl Class {
    #[inline]
    fn first(&self) -> Option<Entry> {
        match (self.front, self.heap.first()) {
            (Some(front), Some(&top)) => Some(front.min(top)),
            (front, top) => front.or(top.copied()),
        }
    }
}

impl Candidates {
    /// The node of the lowest rank, once each class has been given its grace.
    pub(super) fn first(&self, graces: &[u64]) -> Option<NodeId> {
        let heads = self.occupied.iter().map(|&class| usize::from(class)).filter_map(|class| {
            let (Rank(first, second), node) = self.classes[class].first()?;
            Some((first.saturating_add(graces.get(class).copied().unwrap_or(0)), second, node))
        });
        heads.min().map(|(_, _, node)| node)
    }

    /// The class under which `node` is listed, if it is.
    pub(super) fn class_of(&self, node: NodeId) -> Option<u8> {
        self.seat(node).map(|seat| seat.class)
    }

    /// The nodes that eviction can reach, or `None` if any is out of order or in the wrong seat.
    pub(super) fn count(&self) -> Option<usize> {
        let mut count = 0;
        for &class in &self.occupied {
            let Class { front, back, heap } = &self.classes[usize::from(class)];
            let seated = |(rank, node): Entry, heaped| {
                self.seat(node).filter(|it| (it.rank, it.class, it.heaped) == (rank, class, heaped))
            };
            for (at, &entry) in heap.iter().enumerate() {
                seated(entry, Some(at as u32))
                    .filter(|_| heap[at.saturating_sub(1) / 2] <= entry)?;
            }
            count += heap.len();
            let (mut last, mut next) = (None::<Entry>, *front);
            while let Some(entry) = next {
                let ahead = last.unwrap_or(entry).1;
                let seat = seated(entry, None).filter(|it| it.ahead == ahead && last < next)?;
                let behind = (self.seat(seat.behind)?.rank, seat.behind);
                (last, next) = (next, Some(behind).filter(|&behind| behind != entry));
                count += 1;
            }
            (last == *back).then_some(())?;
        }
        Some(count)
    }

    #[inline]
    fn seat(&self, node: NodeId) -> Option<&Seat> {
        self.seats.get(node.index())?.as_ref()
    }

    #[inline]
    fn seat_mut(&mut self, node: NodeId) -> &mut Seat {
        self.seats[node.index()].as_mut().expect("a listed node has a seat")
    }

    /// Adds, re-ranks or, for `None`, removes `node`.
    #[inline]
    pub(super) fn set(&mut self, node: NodeId, standing: Option<(u8, Rank)>) {
        if self.seat(node).map(|seat| (seat.class, seat.rank)) != standing {
            self.remove(node);
            standing.into_iter().for_each(|(class, rank)| self.push(class, (rank, node)));
        }
    }

    fn push(&mut self, class: u8, entry @ (rank, node): Entry) {
        if self.seats.len() <= node.index() {
            self.seats.resize(node.index() + 1, None);
        }
        if self.classes.len() <= class.into() {
            self.classes.resize(usize::from(class) + 1, Class::default());
        }
        let Class { front, back, heap } = &mut self.classes[usize::from(class)];
        if front.is_none() && heap.is_empty() {
            self.occupied.push(class);
        }
        let ahead = back.unwrap_or(entry).1;
        self.seats[node.index()] = Some(Seat { rank, class, heaped: None, ahead, behind: node });
        if *back < Some(entry) {
            (*front, *back) = (front.or(Some(entry)), Some(entry));
            self.seat_mut(ahead).behind = node;
        } else {
            let at = heap.len();
            heap.push(entry);
            self.settle(class, at, entry);
        }
    }

    fn remove(&mut self, node: NodeId) {
        let Some(seat) = self.seats.get_mut(node.index()).and_then(Option::take) else { return };
        let class = usize::from(seat.class);
        if let Some(at) = seat.heaped.map(|at| at as usize) {
            let heap = &mut self.classes[class].heap;
            heap.swap_remove(at);
            if let Some(&last) = heap.get(at) {
                self.settle(seat.class, at, last);
            }
        } else {
            let [ahead, behind] = [seat.ahead, seat.behind].map(|it| (it != node).then_some(it));
            let ahead = ahead.map(|id| {
                self.seat_mut(id).behind = behind.unwrap_or(id);
                (self.seat_mut(id).rank, id)
            });
            let behind = behind.map(|id| {
                self.seat_mut(id).ahead = ahead.map_or(id, |ahead| ahead.1);
                (self.seat_mut(id).rank, id)
            });
            if ahead.is_none() {
                self.classes[class].front = behind;
            }
            if behind.is_none() {
                self.classes[class].back = ahead;
            }
        }
        if self.classes[class].first().is_none() {
            self.occupied.retain(|&other| other != seat.class);
        }
    }

    /// Moves the hole at `at` in a heap to where `entry` belongs, and fills it.
    fn settle(&mut self, class: u8, mut at: usize, entry: Entry) {
        let heap = &mut self.classes[usize::from(class)].heap[..];
        let mut put = |heap: &mut [Entry], at: usize, entry: Entry| {
            #[cfg(test)]
            {
                self.moves += 1;
            }
            heap[at] = entry;
            if let Some(seat) = &mut self.seats[entry.1.index()] {
                seat.heaped = Some(at as u32);
            }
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

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::{collection::vec, option, prelude::*};

    use super::*;

    /// Five nodes of class 0 in the queue, and five in the heap.
    fn filled() -> Candidates {
        let mut candidates = Candidates::default();
        for (node, rank) in (0..).zip([5, 6, 7, 8, 9, 0, 1, 2, 3, 4]) {
            candidates.set(NodeId(node), Some((0, Rank(rank, 0))));
        }
        candidates
    }

    #[test]
    fn damage_to_the_queue_or_the_heap_shows_in_the_count() {
        let cases: [fn(&mut Candidates); 8] = [
            |it| it.seat_mut(NodeId(2)).rank = Rank(1, 0),
            |it| it.seat_mut(NodeId(2)).ahead = NodeId(0),
            |it| it.seat_mut(NodeId(2)).behind = NodeId(2),
            |it| it.seat_mut(NodeId(2)).class = 1,
            |it| it.seat_mut(NodeId(6)).heaped = Some(2),
            |it| (it.seat_mut(NodeId(9)).rank.0, it.classes[0].heap[4].0.0) = (0, 0),
            |it| it.classes[0].back = None,
            |it| it.occupied.clear(),
        ];
        assert_eq!(filled().count(), Some(10));
        for (case, damage) in cases.into_iter().enumerate() {
            let mut candidates = filled();
            damage(&mut candidates);
            assert_ne!(candidates.count(), Some(10), "case {case}");
        }
    }

    proptest! {
        #[test]
        fn the_first_is_the_least_of_a_plain_list(
            changes in vec((0..24u32, option::weighted(0.7, (0..3u8, 0..40u64, 0..2u64))), 0..200),
            graces in vec(0..20u64, 0..4),
        ) {
            let (mut candidates, mut model) = (Candidates::default(), BTreeMap::new());
            for (now, (node, change)) in (0..).zip(changes) {
                let standing = change.map(|(class, lead, tie)| (class, Rank(now + lead, tie)));
                candidates.set(NodeId(node), standing);
                model.insert(NodeId(node), standing);
                let listed = Vec::from_iter(model.iter().filter_map(|(&node, &standing)| {
                    let (class, Rank(first, second)) = standing?;
                    Some((first + graces.get(usize::from(class)).unwrap_or(&0), second, node))
                }));
                prop_assert_eq!(candidates.first(&graces), listed.iter().min().map(|it| it.2));
                prop_assert_eq!(candidates.count(), Some(listed.len()));
            }
        }
    }
}
