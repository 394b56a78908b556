//! Plans one layer, by solving each node apart and joining the results.

use super::{
    board::{Board, Problem, VACANT},
    fresh,
    homes::{Assignment, Nodes},
    repair::{Front, Start, Steps},
};
use crate::{Gpu, Topology, load::is_busy};

/// The expert in each slot of a layer, or [`VACANT`].
pub(super) type Row = Vec<u16>;

/// Scales counts so that the mean live GPU carries 1. An idle layer's experts count as equal.
pub(super) fn scaled(counts: &[f64], topology: &Topology) -> Vec<f32> {
    let gpus = topology.live_gpus().count() as f64;
    if !is_busy(counts) {
        return vec![(gpus / counts.len() as f64) as f32; counts.len()];
    }
    let total: f64 = counts.iter().sum();
    // `abs` clears the sign of -0, as searches order loads by their bits.
    counts.iter().map(|count| (count / total * gpus).abs() as f32).collect()
}

/// One node's share of a layer.
struct Part<'a> {
    gpus: &'a [Gpu],
    experts: Vec<usize>,
    load: Vec<f32>,
    width: usize,
}

impl Part<'_> {
    fn problem(&self) -> Problem<'_> {
        Problem { load: &self.load, gpus: self.gpus.len(), width: self.width }
    }

    /// With room for every expert on every GPU, that is the plan, and it is perfect.
    fn saturated(&self) -> Option<Vec<u16>> {
        let gpu = || (0..self.width).map(|slot| (slot % self.experts.len()) as u16);
        (self.width >= self.experts.len()).then(|| self.gpus.iter().flat_map(|_| gpu()).collect())
    }

    fn slots(&self) -> impl Iterator<Item = usize> + '_ {
        self.gpus.iter().flat_map(|gpu| gpu.index() * self.width..(gpu.index() + 1) * self.width)
    }

    fn read(&self, row: &[u16], experts: usize) -> Vec<u16> {
        let mut local = vec![VACANT; experts];
        (0..).zip(&self.experts).for_each(|(index, &expert)| local[expert] = index);
        self.slots().map(|slot| *local.get(usize::from(row[slot])).unwrap_or(&VACANT)).collect()
    }

    fn write(&self, local: &[u16], row: &mut [u16]) {
        for (slot, &index) in self.slots().zip(local) {
            row[slot] = self.experts[usize::from(index)] as u16;
        }
    }
}

/// A layer planned from nothing.
pub(super) struct Fresh {
    assignment: Assignment,
    pub(super) row: Row,
    pub(super) peak: f32,
}

/// A layout that a running layer could change to.
pub(super) struct Choice {
    pub(super) moves: usize,
    pub(super) peak: f32,
    pub(super) row: Row,
}

pub(super) struct Layer<'a> {
    topology: &'a Topology,
    load: &'a [f32],
    nodes: Nodes<'a>,
}

impl<'a> Layer<'a> {
    pub(super) fn new(topology: &'a Topology, load: &'a [f32]) -> Self {
        Self { topology, load, nodes: Nodes::new(topology, load) }
    }

    /// The nodes with live GPUs, busiest first.
    fn parts(&self, assignment: &[usize], running: &[u16]) -> Vec<Part<'_>> {
        let members = self.nodes.members(assignment, running).into_iter().zip(&self.nodes.gpus);
        let mut parts: Vec<_> = (members.filter(|(_, gpus)| !gpus.is_empty()))
            .map(|(experts, gpus)| {
                let load = experts.iter().map(|&expert| self.load[expert]).collect();
                Part { gpus, experts, load, width: self.topology.slots_per_gpu() }
            })
            .collect();
        parts.sort_by_cached_key(|part| std::cmp::Reverse(part.problem().mean().to_bits()));
        parts
    }

    fn solve(&self, assignment: Assignment, mut effort: Option<&mut usize>) -> Fresh {
        let (mut row, mut peak) = (vec![VACANT; self.topology.slots()], 0.0f32);
        for part in self.parts(&assignment, &[]) {
            let (local, part_peak) = match part.saturated() {
                Some(local) => (local, part.problem().mean()),
                None => {
                    let mut board = fresh::greedy(part.problem());
                    if let Some(effort) = effort.as_deref_mut() {
                        board = fresh::improve(board, peak, effort);
                    }
                    let peak = board.peak();
                    (board.row, peak)
                }
            };
            part.write(&local, &mut row);
            peak = peak.max(part_peak);
        }
        Fresh { assignment, row, peak }
    }

    /// The plan of greedy packing alone.
    pub(super) fn greedy(&self) -> Fresh {
        self.solve(self.nodes.greedy(), None)
    }

    pub(super) fn fresh(&self) -> Fresh {
        /// Nodes whose GPUs are this even leave nothing to gain from regrouping.
        const WORTH_REGROUPING: f32 = 1.002;
        let mut effort = fresh::EFFORT;
        let mut best = self.solve(self.nodes.best(), Some(&mut effort));
        let groups = best.assignment.len();
        if groups == self.nodes.gpus.len() {
            return best;
        }
        // Totals mislead when a node's peak is set by a few hot experts, so others get a trial.
        let first = best.assignment.clone();
        let exchanges = (0..groups).flat_map(|a| (0..a).map(move |b| (a, b)));
        let exchanges = exchanges.filter(|&(a, b)| first[a] != first[b]).map(|(a, b)| {
            let mut other = first.clone();
            other.swap(a, b);
            other
        });
        let floor = self.nodes.peak(&first) * WORTH_REGROUPING;
        for (nth, other) in
            std::iter::once(self.nodes.greedy()).chain(exchanges).take(32).enumerate()
        {
            if nth > 0 && best.peak <= floor {
                break;
            }
            if other != first && self.nodes.peak(&other) < best.peak {
                let trial = self.solve(other, Some(&mut effort));
                if trial.peak < best.peak {
                    best = trial;
                }
                if effort == 0 {
                    break;
                }
            }
        }
        best
    }

    /// Valid layouts, from the one nearest to `running` to some as good as `fresh`.
    ///
    /// Each search aims at one of `targets`. With none, only the nearest layout is returned.
    pub(super) fn choices(&self, running: &[u16], fresh: &Fresh, targets: &[f32]) -> Vec<Choice> {
        const MAX_EXCHANGES: usize = 3;
        /// Getting a node closer to its mean than this takes many moves for nothing.
        const NEARLY_EVEN: f32 = 1.001;
        let nearest = self.nodes.nearest(running);
        let mut assignments = vec![nearest.clone()];
        if !targets.is_empty() {
            let exchanges =
                std::iter::successors(Some(nearest.clone()), |last| self.nodes.exchanged(last));
            assignments.extend(exchanges.skip(1).take(MAX_EXCHANGES));
            let regrouped = self.nodes.aligned(&fresh.assignment, &nearest);
            if !assignments.contains(&regrouped) {
                assignments.push(regrouped);
            }
        }
        let mut choices = Vec::new();
        for assignment in assignments {
            let parts = self.parts(&assignment, running);
            let floor = parts[0].problem().mean() * NEARLY_EVEN;
            let mut targets: Vec<_> = targets.iter().map(|target| target.max(floor)).collect();
            targets.dedup();
            let fronts: Vec<_> =
                parts.iter().map(|part| self.front(part, running, fresh, &targets)).collect();
            self.join(&parts, &fronts, &mut choices);
        }
        choices
    }

    fn front(&self, part: &Part<'_>, running: &[u16], fresh: &Fresh, targets: &[f32]) -> Front {
        let (problem, mut front) = (part.problem(), Front::default());
        let start = Start::new(problem, part.read(running, self.load.len()));
        if let Some(row) = part.saturated() {
            front.offer(start.lacking(), problem.mean(), &row);
            return front;
        }
        let nearest = start.board(start.replicas());
        start.descend(nearest.clone(), f32::INFINITY, Steps::Any, &mut front);
        let Some(lowest) = targets.iter().copied().reduce(f32::min).filter(|&t| t < nearest.peak())
        else {
            return front;
        };
        let best = self.fresh_board(part, fresh, lowest);
        start.offer_matched(&best, &mut front);
        for &target in targets {
            let reached = start.descend(nearest.clone(), target, Steps::Any, &mut front);
            // Counts change a slot at a time above, which can stall where GPUs have few slots.
            if !reached || problem.width == 2 {
                start.descend(
                    start.board(best.replicas.clone()),
                    target,
                    Steps::SwapsOnly,
                    &mut front,
                );
            }
            if problem.width == 2 {
                let replicas = fresh::recount_pairs(problem, nearest.replicas.clone(), target);
                start.descend(start.board(replicas), target, Steps::SwapsOnly, &mut front);
            }
        }
        front
    }

    /// The node's part of `fresh` if that gives it the same experts, else a plan of its own.
    fn fresh_board<'p>(&self, part: &'p Part<'_>, fresh: &Fresh, enough: f32) -> Board<'p> {
        let row = part.read(&fresh.row, self.load.len());
        let mut replicas = vec![0; part.experts.len()];
        row.iter()
            .filter(|&&held| held != VACANT)
            .for_each(|&held| replicas[usize::from(held)] += 1);
        if row.contains(&VACANT) || replicas.contains(&0) {
            fresh::improve(fresh::greedy(part.problem()), enough, &mut (fresh::EFFORT / 8))
        } else {
            Board::fill(part.problem(), row, replicas)
        }
    }

    /// Walks the nodes' fronts together, always advancing the node with the highest peak.
    fn join(&self, parts: &[Part<'_>], fronts: &[Front], choices: &mut Vec<Choice>) {
        let mut at = vec![0; parts.len()];
        let mut row = vec![VACANT; self.topology.slots()];
        parts.iter().zip(fronts).for_each(|(part, front)| part.write(&front.0[0].row, &mut row));
        let mut next_moves = 0;
        loop {
            let stops = || fronts.iter().zip(&at).map(|(front, &at)| &front.0[at]);
            let busiest = stops().enumerate().max_by(|a, b| a.1.peak.total_cmp(&b.1.peak));
            let (node, stop) = busiest.expect("a GPU is live");
            let moves = stops().map(|stop| stop.moves).sum();
            let next = fronts[node].0.get(at[node] + 1);
            // A choice copies the layout, so those that cost nearly the same are left out.
            if moves >= next_moves || next.is_none() {
                choices.push(Choice { moves, peak: stop.peak, row: row.clone() });
                next_moves = moves + moves / 32;
            }
            let Some(next) = next else { return };
            at[node] += 1;
            parts[node].write(&next.row, &mut row);
        }
    }
}
