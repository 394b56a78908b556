//! Branch and bound for a handful of slots, where local search has too few moves to choose from.

use super::board::{Board, NOISE, Problem, VACANT};

pub(super) const MAX_SLOTS: usize = 12;
/// Keeps a layer under a millisecond or so. Searches over ten slots or fewer end well before.
const MAX_VISITS: usize = 50_000;

/// Replaces `board` with the best that there is, and returns the work done.
pub(super) fn solve(board: &mut Board<'_>) -> usize {
    let problem = board.problem;
    let mut order: Vec<_> = (0..problem.load.len()).collect();
    order.sort_by(|&a, &b| problem.load[b].total_cmp(&problem.load[a]));
    let mut search = Search {
        problem,
        order,
        row: vec![VACANT; problem.slots()],
        peak: board.peak(),
        best: None,
        visits: 0,
    };
    search.place(0, problem.slots() - problem.load.len(), [(0, 0.0); MAX_SLOTS]);
    if let Some(row) = search.best {
        let mut replicas = vec![0; problem.load.len()];
        row.iter().for_each(|&expert| replicas[usize::from(expert)] += 1);
        *board = Board::fill(problem, row, replicas);
    }
    16 * search.visits
}

/// Slots used and load, per GPU.
type Gpus = [(usize, f32); MAX_SLOTS];

struct Search<'a> {
    problem: Problem<'a>,
    order: Vec<usize>,
    row: Vec<u16>,
    peak: f32,
    best: Option<Vec<u16>>,
    visits: usize,
}

impl Search<'_> {
    /// Tries every set of GPUs for the `nth` heaviest expert.
    fn place(&mut self, nth: usize, spare: usize, gpus: Gpus) {
        let Problem { gpus: count, width, .. } = self.problem;
        let Some(&expert) = self.order.get(nth) else {
            let peak = gpus.iter().fold(0.0, |peak, gpu| gpu.1.max(peak));
            if spare == 0 && peak < self.peak - NOISE {
                (self.peak, self.best) = (peak, Some(self.row.clone()));
            }
            return;
        };
        self.visits += 1;
        let mask = |test: &dyn Fn(usize) -> bool| {
            (0..count).fold(0u32, |m, g| m | u32::from(test(g)) << g)
        };
        let (full, empty) = (mask(&|gpu| gpus[gpu].0 == width), mask(&|gpu| gpus[gpu].0 == 0));
        'sets: for set in 1..1u32 << count {
            let replicas = set.count_ones() as usize;
            // Empty GPUs are alike, so they are taken in order.
            let skips_one = set & empty & (empty & !set) << 1 != 0;
            if set & full != 0 || skips_one || replicas > spare + 1 || self.visits >= MAX_VISITS {
                continue;
            }
            let mut next = gpus;
            for gpu in (0..count).filter(|gpu| set >> gpu & 1 == 1) {
                let (used, load) = &mut next[gpu];
                self.row[gpu * width + *used] = expert as u16;
                *used += 1;
                *load += self.problem.share(expert, replicas as u16);
                if *load >= self.peak - NOISE {
                    continue 'sets;
                }
            }
            self.place(nth + 1, spare + 1 - replicas, next);
        }
    }
}
