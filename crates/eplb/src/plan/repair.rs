//! Lowers the peak of a running layout with few moves.

use std::ops::Range;

use super::board::{Board, NOISE, Problem, VACANT, Windows, larger, scan};

/// Added to a step's moves, so that a free step of next to no use does not beat a useful one.
const OVERHEAD_MOVES: f32 = 0.75;

/// Whether a search may change the replica counts that it starts with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Steps {
    Any,
    SwapsOnly,
}

/// A layout that a search passed through.
#[derive(Debug, Clone)]
pub(super) struct Stop {
    pub(super) moves: usize,
    pub(super) peak: f32,
    pub(super) row: Vec<u16>,
}

/// The stops that no other beats on both counts: moves rise and the peak falls.
#[derive(Debug, Default)]
pub(super) struct Front(pub(super) Vec<Stop>);

impl Front {
    pub(super) fn offer(&mut self, moves: usize, peak: f32, row: &[u16]) {
        if self.0.iter().any(|stop| stop.moves <= moves && stop.peak <= peak) {
            return;
        }
        self.0.retain(|stop| stop.moves < moves || stop.peak < peak);
        let at = self.0.partition_point(|stop| stop.moves < moves);
        self.0.insert(at, Stop { moves, peak, row: row.to_vec() });
    }
}

/// The weights that the GPUs have now.
pub(super) struct Start<'a> {
    problem: Problem<'a>,
    /// The expert in each slot, leaving out second copies on a GPU.
    row: Vec<u16>,
    /// The GPUs that have each expert, as `(expert, gpu)` in order from `first[expert]`.
    holders: Vec<(u16, u16)>,
    first: Vec<usize>,
}

impl<'a> Start<'a> {
    pub(super) fn new(problem: Problem<'a>, mut row: Vec<u16>) -> Self {
        let mut holders = Vec::with_capacity(row.len());
        for (gpu, held) in row.chunks_mut(problem.width).enumerate() {
            for slot in 0..held.len() {
                if held[..slot].contains(&held[slot]) {
                    held[slot] = VACANT;
                } else if held[slot] != VACANT {
                    holders.push((held[slot], gpu as u16));
                }
            }
        }
        holders.sort_unstable();
        let mut first = vec![0; problem.load.len() + 1];
        holders.iter().for_each(|&(expert, _)| first[usize::from(expert) + 1] += 1);
        (1..first.len()).for_each(|expert| first[expert] += first[expert - 1]);
        Self { problem, row, holders, first }
    }

    fn holders_of(&self, expert: u16) -> &[(u16, u16)] {
        &self.holders[self.first[usize::from(expert)]..self.first[usize::from(expert) + 1]]
    }

    fn gpus_with(&self, expert: u16) -> impl ExactSizeIterator<Item = usize> + '_ {
        self.holders_of(expert).iter().map(|&(_, gpu)| usize::from(gpu))
    }

    /// 1 if `gpu` would have to receive `expert`, else 0.
    fn cost(&self, gpu: usize, expert: u16) -> f32 {
        let held = self.row[gpu * self.problem.width..][..self.problem.width].contains(&expert);
        if held { 0.0 } else { 1.0 }
    }

    fn costs(&self, row: &[u16]) -> Vec<f32> {
        let gpus = row.chunks(self.problem.width).enumerate();
        gpus.flat_map(|(gpu, held)| held.iter().map(move |&expert| self.cost(gpu, expert)))
            .collect()
    }

    /// The moves that it takes to give every GPU every expert.
    pub(super) fn lacking(&self) -> usize {
        self.problem.gpus * self.problem.load.len() - self.holders.len()
    }

    /// The valid counts nearest to the present ones.
    pub(super) fn replicas(&self) -> Vec<u16> {
        let mut replicas: Vec<_> =
            self.first.windows(2).map(|w| (w[1] - w[0]).max(1) as u16).collect();
        self.problem.fit_replicas(&mut replicas);
        replicas
    }

    /// The present layout with these counts. Surplus replicas leave the busiest GPUs.
    pub(super) fn board(&self, replicas: Vec<u16>) -> Board<'a> {
        let (problem, mut row) = (self.problem, self.row.clone());
        let share =
            |&e: &u16| replicas.get(usize::from(e)).map_or(0.0, |&n| problem.share(e.into(), n));
        for (expert, &count) in (0..).zip(&replicas) {
            let surplus = self.gpus_with(expert).len().saturating_sub(count.into());
            if surplus == 0 {
                continue;
            }
            let slots = |gpu: usize| gpu * problem.width..(gpu + 1) * problem.width;
            let mut gpus: Vec<_> = self.gpus_with(expert).collect();
            gpus.sort_by_cached_key(|&gpu| {
                row[slots(gpu)].iter().map(share).sum::<f32>().to_bits()
            });
            for &gpu in gpus.iter().rev().take(surplus) {
                row[slots(gpu)]
                    .iter_mut()
                    .filter(|held| **held == expert)
                    .for_each(|held| *held = VACANT);
            }
        }
        Board::fill(problem, row, replicas)
    }

    /// Offers an unrelated layout, after handing each GPU the part of it that it knows best.
    pub(super) fn offer_matched(&self, board: &Board<'_>, front: &mut Front) {
        let Problem { gpus, width, .. } = self.problem;
        // A replica is matched with only a few of a hot expert's holders, each with different ones.
        let (mut shared, mut seen) = (Vec::new(), vec![0; board.replicas.len()]);
        for (slot, &expert) in board.row.iter().enumerate() {
            let (holders, nth) = (self.holders_of(expert), &mut seen[usize::from(expert)]);
            let few = (*nth..).take(holders.len().min(4)).map(|at| holders[at % holders.len()].1);
            shared.extend(few.map(|gpu| (slot / width, usize::from(gpu))));
            *nth += 1;
        }
        shared.sort_unstable();
        let mut overlaps: Vec<_> = shared.chunk_by(|a, b| a == b).collect();
        overlaps.sort_by_key(|overlap| std::cmp::Reverse(overlap.len()));
        let (mut part_of, mut given) = (vec![None; gpus], vec![false; gpus]);
        for (part, gpu) in overlaps.into_iter().map(|overlap| overlap[0]) {
            if part_of[gpu].is_none() && !given[part] {
                (part_of[gpu], given[part]) = (Some(part), true);
            }
        }
        let mut others = (0..gpus).filter(|&part| !given[part]);
        let parts = part_of.into_iter().filter_map(|part| part.or_else(|| others.next()));
        let row: Vec<_> =
            parts.flat_map(|part| &board.row[board.slots_of(part)]).copied().collect();
        front.offer(self.costs(&row).iter().sum::<f32>() as usize, board.peak(), &row);
    }

    /// Brings one GPU after another down to `target`, offering layouts on the way, and
    /// returns whether it got there.
    ///
    /// Each step is the one that removes the most excess load per move. A replica that has moved
    /// already moves on for free, so swaps grow into cycles that cost one move per GPU.
    pub(super) fn descend(
        &self,
        board: Board<'a>,
        target: f32,
        steps: Steps,
        front: &mut Front,
    ) -> bool {
        let costs = self.costs(&board.row);
        let steep = 0.5 / larger(board.peak() - target, NOISE);
        let has_spares = board.row.len() > board.replicas.len();
        let mut descent = Descent {
            start: self,
            board,
            costs,
            excess: Excess { target, steep },
            windows: Windows::new(self.problem),
            stakes: (steps == Steps::Any && has_spares).then(Stakes::default),
        };
        let mut next_offer = 0;
        for step in 0.. {
            let peak = descent.board.peak();
            let is_done = peak <= target || descent.windows.turns() >= 4 * self.problem.slots();
            let best = if is_done { None } else { descent.best_step() };
            // An offer copies the layout, so they thin out as the search goes on.
            if step == next_offer || best.is_none() {
                front.offer(descent.costs.iter().sum::<f32>() as usize, peak, &descent.board.row);
                next_offer = step + 1 + step / 16;
            }
            let Some(best) = best else { break };
            descent.take(best);
        }
        descent.board.peak() <= target
    }
}

/// The penalty on a GPU's load. It is convex, so sharing an excess out counts as progress.
#[derive(Clone, Copy)]
struct Excess {
    target: f32,
    steep: f32,
}

impl Excess {
    #[inline(always)]
    fn of(self, load: f32) -> f32 {
        let over = larger(load - self.target, 0.0);
        over * (1.0 + self.steep * over)
    }
}

#[inline(always)]
fn worth(gain: f32, moves: f32) -> f32 {
    (gain - NOISE) / (larger(moves, 0.0) + OVERHEAD_MOVES)
}

#[derive(Clone, Copy)]
enum Step {
    Swap(usize, usize),
    Reassign(usize, u16),
}

struct Descent<'a, 'b> {
    start: &'b Start<'a>,
    board: Board<'a>,
    /// Per slot: 1 if its GPU must receive what it holds.
    costs: Vec<f32>,
    excess: Excess,
    windows: Windows,
    /// Absent if replica counts are to stay as they are.
    stakes: Option<Stakes>,
}

/// Per expert, what a change in its replica count would do.
///
/// Working these out reads every slot, so with several windows they are kept for as many steps.
#[derive(Default)]
struct Stakes {
    /// The load on each replica, with one more.
    split: Vec<f32>,
    /// What the holders gain from one more replica, and lose from one fewer. Adding the two errs on
    /// the safe side when a GPU holds both experts, because the penalty is convex.
    relief: Vec<f32>,
    burden: Vec<f32>,
    steps_left: usize,
}

impl Stakes {
    fn new(board: &Board<'_>, excess: Excess, steps_left: usize) -> Self {
        let (problem, experts) = (board.problem, board.replicas.len());
        let split: Vec<f32> =
            (0..experts).map(|e| problem.share(e, board.replicas[e] + 1)).collect();
        let (mut relief, mut burden) = (vec![0.0; experts], vec![0.0; experts]);
        for (holder, &load) in board.gpu_load.iter().enumerate() {
            let now = excess.of(load);
            for slot in board.slots_of(holder) {
                let expert = usize::from(board.row[slot]);
                if now > 0.0 {
                    relief[expert] += now - excess.of(board.rest[slot] + split[expert]);
                }
                if let Some(load) = board.merged_load(slot) {
                    burden[expert] += excess.of(load) - now;
                }
            }
        }
        Self { split, relief, burden, steps_left }
    }

    /// Rules out another change to `expert` until the stakes are worked out again.
    fn freeze(&mut self, expert: u16) {
        self.relief[usize::from(expert)] = f32::NEG_INFINITY;
        self.burden[usize::from(expert)] = f32::INFINITY;
    }
}

impl Descent<'_, '_> {
    /// The best way to relieve the busiest GPU, from the first window that has any.
    fn best_step(&mut self) -> Option<Step> {
        let (gpu, mut best) = (self.board.busiest(), (0.0, None));
        let count = self.windows.count();
        for nth in 0..count {
            let others = self.windows.advance();
            // With one slot a GPU, a swap only renames two GPUs.
            if self.board.problem.width > 1 {
                self.find_swap(gpu, others.clone(), &mut best);
            }
            if let Some(stakes) = &mut self.stakes {
                let is_last_chance = nth + 1 == count;
                if stakes.steps_left == 0 || is_last_chance {
                    *stakes = Stakes::new(&self.board, self.excess, count);
                }
                stakes.steps_left -= 1;
                self.find_reassignment(gpu, others, &mut best);
            }
            if best.1.is_some() {
                break;
            }
        }
        best.1
    }

    fn take(&mut self, step: Step) {
        let changed = match step {
            Step::Swap(a, b) => {
                self.board.swap(a, b);
                [a, b]
            }
            Step::Reassign(slot, expert) => {
                if let Some(stakes) = &mut self.stakes {
                    stakes.freeze(self.board.row[slot]);
                    stakes.freeze(expert);
                }
                self.board.reassign(slot, expert);
                [slot, slot]
            }
        };
        for slot in changed {
            self.costs[slot] =
                self.start.cost(slot / self.board.problem.width, self.board.row[slot]);
        }
    }

    fn find_swap(&self, gpu: usize, others: Range<usize>, best: &mut (f32, Option<Step>)) {
        let (board, excess) = (&self.board, self.excess);
        let width = board.problem.width;
        let slots = others.start * width..others.end * width;
        let (shares, rests) = (&board.share[slots.clone()], &board.rest[slots.clone()]);
        // Moves that a swap adds on account of the other slot's replica coming here.
        let mut incoming: Vec<f32> =
            self.costs[slots.clone()].iter().map(|cost| 1.0 - cost).collect();
        for &known in &self.start.row[board.slots_of(gpu)] {
            if known != VACANT && !board.holds(gpu, known) {
                for (moves, &held) in incoming.iter_mut().zip(&board.row[slots.clone()]) {
                    *moves -= f32::from(u8::from(held == known));
                }
            }
        }
        let before: Vec<f32> = (shares.iter().zip(rests))
            .map(|(share, rest)| excess.of(board.gpu_load[gpu]) + excess.of(share + rest))
            .collect();
        for a in board.slots_of(gpu) {
            let (share, rest, outgoing) = (board.share[a], board.rest[a], 1.0 - self.costs[a]);
            let homes = self.start.holders_of(board.row[a]);
            let from = |gpu: usize| homes.partition_point(|home| usize::from(home.1) < gpu);
            let homes = &homes[from(others.start)..from(others.end)];
            let adjust = |incoming: &mut [f32], by: f32| {
                for home in homes.iter().map(|home| usize::from(home.1) - others.start) {
                    incoming[home * width..][..width].iter_mut().for_each(|moves| *moves += by);
                }
            };
            adjust(&mut incoming, -1.0);
            let score = |[other, others_rest, moves, before]: [f32; 4]| {
                let after = excess.of(rest + other) + excess.of(others_rest + share);
                worth(before - after, moves + outgoing)
            };
            scan([shares, rests, &incoming, &before], best.0, score, |nth, worth| {
                let b = slots.start + nth;
                if board.can_swap(a, b) {
                    *best = (worth, Some(Step::Swap(a, b)));
                }
                best.0
            });
            adjust(&mut incoming, 1.0);
        }
    }

    /// Looks for a spare replica to give up: on `gpu`, or elsewhere in favour of an expert on `gpu`.
    fn find_reassignment(&self, gpu: usize, others: Range<usize>, best: &mut (f32, Option<Step>)) {
        let (board, excess) = (&self.board, self.excess);
        let Some(Stakes { split, relief, burden, .. }) = &self.stakes else { return };
        let own = (!others.contains(&gpu)).then_some(gpu);
        for (slot, holder) in others.chain(own).flat_map(|g| board.slots_of(g).map(move |s| (s, g)))
        {
            let Some(freed) = board.merged_load(slot).map(|load| excess.of(load)) else { continue };
            let (freed, rest) = (freed - burden[usize::from(board.row[slot])], board.rest[slot]);
            let gain = |[split, relief]: [f32; 2]| freed + relief - excess.of(rest + split);
            // Going back to an earlier home costs no move, but is too rare to search for.
            let bar = |best: f32| NOISE + best * (1.0 - self.costs[slot] + OVERHEAD_MOVES);
            let first_bar = bar(best.0);
            let mut consider = |expert: usize, gain: f32| {
                if gain > first_bar && !board.holds(holder, expert as u16) {
                    let moves = self.start.cost(holder, expert as u16) - self.costs[slot];
                    if worth(gain, moves) > best.0 {
                        *best = (worth(gain, moves), Some(Step::Reassign(slot, expert as u16)));
                    }
                }
                bar(best.0)
            };
            if holder == gpu {
                scan([split, relief], first_bar, gain, consider);
            } else {
                for expert in board.row[board.slots_of(gpu)].iter().map(|&e| usize::from(e)) {
                    consider(expert, gain([split[expert], relief[expert]]));
                }
            }
        }
    }
}
