//! Chooses which node gets each GPU's share of a new plan. The balance is the same either way.
//!
//! SGLang sends a token to the first replica on its own node. That splits an expert's load evenly
//! only if its replicas are all on one node or all on different ones, so that is the aim.

use std::{cmp::Reverse, collections::VecDeque};

use super::layer::Row;
use crate::{Gpu, Slot, Topology};

/// `row` with its GPUs' contents exchanged, seating the experts with the most at stake first.
pub(super) fn seat(row: Row, load: &[f32], topology: &Topology) -> Row {
    if topology.nodes() == 1 || topology.groups().is_some() {
        return row;
    }
    let mut holders: Vec<_> = (topology.live_gpus().flat_map(|gpu| topology.slots_of(gpu)))
        .map(|slot| (row[slot], topology.gpu_of(Slot(slot as u32))))
        .collect();
    holders.sort_unstable();
    holders.dedup();
    // Two replicas are always either together or apart.
    let mut experts: Vec<_> =
        holders.chunk_by(|a, b| a.0 == b.0).filter(|holders| holders.len() > 2).collect();
    experts.sort_by_key(|holders| Reverse(load[usize::from(holders[0].0)].to_bits()));

    let mut hall = Hall::new(topology);
    for holders in experts {
        let gpus: Vec<_> = holders.iter().map(|&(_, gpu)| gpu).collect();
        match hall.common_node(&gpus) {
            Some(node) => gpus.iter().for_each(|&gpu| hall.place(gpu, node)),
            None => hall.spread(&gpus),
        }
    }
    hall.spread(&topology.live_gpus().collect::<Vec<_>>());

    let mut seated = row.clone();
    for (gpu, seat) in (0..).map(Gpu).zip(hall.seats) {
        if let Some(seat) = seat {
            seated[topology.slots_of(seat)].copy_from_slice(&row[topology.slots_of(gpu)]);
        }
    }
    seated
}

struct Hall<'a> {
    topology: &'a Topology,
    /// The GPU that gets each GPU's contents.
    seats: Vec<Option<Gpu>>,
    /// Each node's live GPUs that have none yet.
    free: Vec<Vec<Gpu>>,
    /// Nodes take turns, so that they fill evenly. Full ones drop out when their turn comes.
    turns: VecDeque<usize>,
}

impl<'a> Hall<'a> {
    fn new(topology: &'a Topology) -> Self {
        let mut free = vec![Vec::new(); topology.nodes()];
        topology.live_gpus().for_each(|gpu| free[topology.node_of(gpu)].push(gpu));
        let turns = (0..free.len()).collect();
        Self { topology, seats: vec![None; topology.gpus()], free, turns }
    }

    /// The nodes of those `gpus` that are seated, in order.
    fn nodes(&self, gpus: &[Gpu]) -> Vec<usize> {
        let seats = gpus.iter().filter_map(|gpu| self.seats[gpu.index()]);
        let mut nodes: Vec<_> = seats.map(|seat| self.topology.node_of(seat)).collect();
        nodes.sort_unstable();
        nodes
    }

    /// The node to hold all of `gpus`, if they can no longer be kept apart.
    fn common_node(&self, gpus: &[Gpu]) -> Option<usize> {
        let taken = self.nodes(gpus);
        let waiting = gpus.len() - taken.len();
        let open = self.turns.iter().filter(|&&node| self.is_open(node, &taken));
        if taken.windows(2).all(|pair| pair[0] != pair[1]) && open.take(waiting).count() == waiting
        {
            return None;
        }
        let node = match taken[..] {
            [] => *self.turns.iter().max_by_key(|&&node| self.free[node].len())?,
            [first, .., last] if first != last => return None,
            [first, ..] => first,
        };
        (self.free[node].len() >= waiting).then_some(node)
    }

    fn is_open(&self, node: usize, taken: &[usize]) -> bool {
        !self.free[node].is_empty() && taken.binary_search(&node).is_err()
    }

    /// Seats `gpus` on nodes that have none of them, while there are such nodes.
    fn spread(&mut self, gpus: &[Gpu]) {
        let taken = self.nodes(gpus);
        let mut skips_left = self.turns.len();
        for &gpu in gpus {
            while self.seats[gpu.index()].is_none() {
                let node = self.turns.pop_front().expect("there is a seat for every live GPU");
                if self.free[node].is_empty() {
                    continue;
                }
                self.turns.push_back(node);
                if skips_left == 0 || self.is_open(node, &taken) {
                    self.place(gpu, node);
                }
                skips_left = skips_left.saturating_sub(1);
            }
        }
    }

    fn place(&mut self, gpu: Gpu, node: usize) {
        if self.seats[gpu.index()].is_none() {
            self.seats[gpu.index()] = self.free[node].pop();
        }
    }
}
