//! Decides which node serves each expert. Without groups, all GPUs act as one node.

use std::cmp::Reverse;

use super::board::{NOISE, VACANT};
use crate::{Gpu, Topology};

/// The node of each group. Every node has the same number of groups.
pub(super) type Assignment = Vec<usize>;

pub(super) struct Nodes<'a> {
    topology: &'a Topology,
    load: &'a [f32],
    /// Each node's live GPUs.
    pub(super) gpus: Vec<Vec<Gpu>>,
    group_load: Vec<f32>,
}

impl<'a> Nodes<'a> {
    pub(super) fn new(topology: &'a Topology, load: &'a [f32]) -> Self {
        let (groups, nodes) = match topology.groups() {
            Some(groups) if topology.nodes() > 1 => (groups, topology.nodes()),
            _ => (1, 1),
        };
        let mut gpus = vec![Vec::new(); nodes];
        topology.live_gpus().for_each(|gpu| gpus[topology.node_of(gpu) % nodes].push(gpu));
        let group_load = load.chunks(load.len() / groups).map(|group| group.iter().sum()).collect();
        Self { topology, load, gpus, group_load }
    }

    fn groups_per_node(&self) -> usize {
        self.group_load.len() / self.gpus.len()
    }

    fn group_size(&self) -> usize {
        self.load.len() / self.group_load.len()
    }

    /// A node's load per GPU. A dead node passes its groups on, so it should get light ones.
    fn per_gpu(&self, node: usize, load: f32) -> f32 {
        load / self.gpus[node].len().max(1) as f32
    }

    fn node_loads(&self, assignment: &[usize]) -> Vec<f32> {
        let mut loads = vec![0.0; self.gpus.len()];
        assignment.iter().zip(&self.group_load).for_each(|(&node, load)| loads[node] += load);
        loads
    }

    fn busiest(&self, loads: &[f32]) -> (usize, f32) {
        let per_gpu =
            loads.iter().enumerate().map(|(node, &load)| (node, self.per_gpu(node, load)));
        per_gpu.max_by(|a, b| a.1.total_cmp(&b.1)).expect("there is a node")
    }

    /// The load per GPU on the busiest node.
    pub(super) fn peak(&self, assignment: &[usize]) -> f32 {
        self.busiest(&self.node_loads(assignment)).1
    }

    fn heaviest_first(&self) -> Vec<usize> {
        let mut groups: Vec<_> = (0..self.group_load.len()).collect();
        groups.sort_by_key(|&group| Reverse(self.group_load[group].to_bits()));
        groups
    }

    /// Heaviest group first, each on the lightest node with room.
    pub(super) fn greedy(&self) -> Assignment {
        let mut assignment = vec![0; self.group_load.len()];
        let mut nodes = vec![(0, 0.0); self.gpus.len()];
        for group in self.heaviest_first() {
            let node = (0..nodes.len())
                .filter(|&node| nodes[node].0 < self.groups_per_node())
                .min_by_key(|&node| {
                    self.per_gpu(node, nodes[node].1 + self.group_load[group]).to_bits()
                })
                .expect("nodes divide groups");
            assignment[group] = node;
            nodes[node] = (nodes[node].0 + 1, nodes[node].1 + self.group_load[group]);
        }
        assignment
    }

    /// The exchange of two groups that relieves the busiest node most, if any does.
    pub(super) fn exchanged(&self, assignment: &[usize]) -> Option<Assignment> {
        let loads = self.node_loads(assignment);
        let (busiest, peak) = self.busiest(&loads);
        let (mut bar, mut best) = (peak - NOISE, None);
        for a in (0..assignment.len()).filter(|&group| assignment[group] == busiest) {
            for (b, &other) in assignment.iter().enumerate() {
                let shift = self.group_load[a] - self.group_load[b];
                let relieved = self.per_gpu(busiest, loads[busiest] - shift);
                let peak = relieved.max(self.per_gpu(other, loads[other] + shift));
                if peak < bar {
                    (bar, best) = (peak, Some((a, b)));
                }
            }
        }
        let (a, b) = best?;
        let mut changed = assignment.to_vec();
        changed.swap(a, b);
        Some(changed)
    }

    /// The assignment with the lightest busiest node: exact for a dozen groups or so.
    pub(super) fn best(&self) -> Assignment {
        const MAX_SEARCHED_GROUPS: usize = 16;
        let mut best = self.greedy();
        for _ in 0..best.len() {
            let Some(better) = self.exchanged(&best) else { break };
            best = better;
        }
        if best.len() > MAX_SEARCHED_GROUPS {
            return best;
        }
        let mut search = Search {
            nodes: self,
            order: self.heaviest_first(),
            filled: vec![(0, 0.0); self.gpus.len()],
            trial: best.clone(),
            peak: self.peak(&best),
            best,
            visits_left: 5_000,
        };
        search.assign(0, 0.0);
        search.best
    }

    /// How many experts of each group each node has in `row`, as `[group][node]`.
    fn presence(&self, row: &[u16]) -> Vec<Vec<usize>> {
        let mut presence = vec![vec![0; self.gpus.len()]; self.group_load.len()];
        for (node, present) in self.present(row).iter().enumerate() {
            for (group, members) in present.chunks(self.group_size()).enumerate() {
                presence[group][node] = members.iter().filter(|&&here| here).count();
            }
        }
        presence
    }

    /// Whether each node has each expert on a live GPU.
    fn present(&self, row: &[u16]) -> Vec<Vec<bool>> {
        let on_node = |gpus: &Vec<Gpu>| {
            let mut present = vec![false; self.load.len()];
            let slots = gpus.iter().filter_map(|&gpu| row.get(self.topology.slots_of(gpu)));
            let held = slots.flatten().filter(|&&held| held != VACANT);
            held.for_each(|&expert| present[usize::from(expert)] = true);
            present
        };
        self.gpus.iter().map(on_node).collect()
    }

    /// The assignment that `row` follows, or comes closest to.
    pub(super) fn nearest(&self, row: &[u16]) -> Assignment {
        match_greedily(&self.presence(row), self.groups_per_node())
    }

    /// Renames the nodes of `assignment` so that it keeps as many groups of `current` as it can.
    pub(super) fn aligned(&self, assignment: &[usize], current: &[usize]) -> Assignment {
        // Only nodes with as many live GPUs can stand in for each other, so that outweighs all else.
        let alike = |a: &Vec<Gpu>| {
            self.gpus.iter().map(|b| usize::from(a.len() == b.len()) << 16).collect()
        };
        let mut shared: Vec<Vec<usize>> = self.gpus.iter().map(alike).collect();
        assignment.iter().zip(current).for_each(|(&new, &old)| shared[new][old] += 1);
        let renamed = match_greedily(&shared, 1);
        assignment.iter().map(|&node| renamed[node]).collect()
    }

    /// Each node's experts. A node short of slots spills just enough of them.
    ///
    /// `row` is the running layout, or empty: experts that are away already stay away.
    pub(super) fn members(&self, assignment: &[usize], row: &[u16]) -> Vec<Vec<usize>> {
        let size = self.group_size();
        let mut members = vec![Vec::new(); self.gpus.len()];
        for (group, &node) in assignment.iter().enumerate() {
            members[node].extend(group * size..(group + 1) * size);
        }
        let capacity = |node: usize| self.gpus[node].len() * self.topology.slots_per_gpu();
        let crowded: Vec<_> =
            (0..members.len()).filter(|&n| members[n].len() > capacity(n)).collect();
        let present = if crowded.is_empty() { Vec::new() } else { self.present(row) };
        for node in crowded {
            let host = |members: &[Vec<usize>], guests: &[usize]| {
                let with_room =
                    (0..members.len()).filter(|&n| members[n].len() + guests.len() <= capacity(n));
                with_room.min_by_key(|&host| {
                    let load = members[host].iter().chain(guests).map(|&e| self.load[e]).sum();
                    let absent = guests.iter().filter(|&&expert| !present[host][expert]).count();
                    (absent, self.per_gpu(host, load).to_bits())
                })
            };
            // A group that fits elsewhere as a whole need not be split, but live GPUs need experts.
            while members[node].len() > capacity(node) {
                let kept = members[node].len() - size;
                if kept == 0 && capacity(node) > 0 {
                    break;
                }
                let Some(host) = host(&members, &members[node][kept..]) else { break };
                let group = members[node].split_off(kept);
                members[host].extend(group);
            }
            // Heavy experts go first, since the node has fewer GPUs to carry its load.
            members[node].sort_by_key(|&expert| {
                let away = (0..present.len()).any(|other| other != node && present[other][expert]);
                (away, !present[node][expert], self.load[expert].to_bits())
            });
            while members[node].len() > capacity(node) {
                let expert = members[node].pop().expect("more members than slots");
                let host = host(&members, &[expert]).expect("there are slots for all experts");
                members[host].push(expert);
            }
        }
        members
    }
}

/// Gives each row a column, largest scores first, and each column at most `capacity` rows.
fn match_greedily(scores: &[Vec<usize>], capacity: usize) -> Vec<usize> {
    let mut cells: Vec<_> = (scores.iter().enumerate())
        .flat_map(|(row, scores)| {
            (0..scores.len()).map(move |col| (Reverse(scores[col]), row, col))
        })
        .collect();
    cells.sort_unstable();
    let (mut chosen, mut taken) = (vec![usize::MAX; scores.len()], vec![0; scores[0].len()]);
    for (_, row, column) in cells {
        if chosen[row] == usize::MAX && taken[column] < capacity {
            chosen[row] = column;
            taken[column] += 1;
        }
    }
    chosen
}

struct Search<'a> {
    nodes: &'a Nodes<'a>,
    order: Vec<usize>,
    /// Groups and load so far, per node.
    filled: Vec<(usize, f32)>,
    trial: Assignment,
    best: Assignment,
    peak: f32,
    visits_left: usize,
}

impl Search<'_> {
    fn assign(&mut self, nth: usize, peak: f32) {
        if peak >= self.peak - NOISE || self.visits_left == 0 {
            return;
        }
        self.visits_left -= 1;
        let Some(&group) = self.order.get(nth) else {
            self.peak = peak;
            return self.best.clone_from(&self.trial);
        };
        for node in 0..self.filled.len() {
            let (groups, load) = self.filled[node];
            let gpus = &self.nodes.gpus;
            let like_last = node > 0
                && self.filled[node - 1].0 == 0
                && gpus[node - 1].len() == gpus[node].len();
            if groups == self.nodes.groups_per_node() || like_last {
                continue;
            }
            let raised = load + self.nodes.group_load[group];
            (self.trial[group], self.filled[node]) = (node, (groups + 1, raised));
            self.assign(nth + 1, peak.max(self.nodes.per_gpu(node, raised)));
            self.filled[node] = (groups, load);
        }
    }
}
