//! The working state of a search: some experts on some GPUs, any of which may hold any of them.

use std::{cmp::Reverse, collections::BinaryHeap, ops::Range};

/// A slot that is waiting for [`Board::fill`].
pub(super) const VACANT: u16 = u16::MAX;
/// Smaller gains are rounding noise, since loads are scaled to about 1 per GPU.
pub(super) const NOISE: f32 = 2e-6;

/// A step looks at about this many slots, so its cost does not grow with the cluster.
const WINDOW_SLOTS: usize = 320;

/// Experts and GPUs are numbered from zero here, whatever they are called outside.
#[derive(Debug, Clone, Copy)]
pub(super) struct Problem<'a> {
    pub(super) load: &'a [f32],
    pub(super) gpus: usize,
    /// Slots per GPU.
    pub(super) width: usize,
}

impl Problem<'_> {
    pub(super) fn slots(self) -> usize {
        self.gpus * self.width
    }

    pub(super) fn mean(self) -> f32 {
        self.load.iter().sum::<f32>() / self.gpus as f32
    }

    /// The load on each replica of `expert`, were there `replicas` of them.
    pub(super) fn share(self, expert: usize, replicas: u16) -> f32 {
        self.load[expert] / f32::from(replicas)
    }

    /// Changes as few counts as it takes to use every slot, keeping the heaviest replica light.
    pub(super) fn fit_replicas(self, replicas: &mut [u16]) {
        let used: usize = replicas.iter().map(|&count| usize::from(count)).sum();
        for _ in self.slots()..used {
            let merged = |&expert: &usize| self.share(expert, replicas[expert] - 1).to_bits();
            let donor = (0..replicas.len()).filter(|&e| replicas[e] > 1).min_by_key(merged);
            replicas[donor.expect("there are slots for all experts")] -= 1;
        }
        if used >= self.slots() {
            return;
        }
        // Among equal shares the fewest replicas win, which spreads the spare slots of idle experts.
        let claim = |expert: usize, count: u16| {
            (usize::from(count) < self.gpus)
                .then(|| (self.share(expert, count).to_bits(), Reverse((count, expert as u16))))
        };
        let mut claims: BinaryHeap<_> =
            replicas.iter().enumerate().filter_map(|(e, &count)| claim(e, count)).collect();
        for _ in used..self.slots() {
            let (_, Reverse((count, expert))) = claims.pop().expect("experts can fill a GPU");
            replicas[usize::from(expert)] += 1;
            claims.extend(claim(expert.into(), count + 1));
        }
    }
}

/// No GPU holds an expert twice, so a problem needs at least `width` experts.
#[derive(Debug, Clone)]
pub(super) struct Board<'a> {
    pub(super) problem: Problem<'a>,
    /// The expert in each slot.
    pub(super) row: Vec<u16>,
    pub(super) replicas: Vec<u16>,
    /// Per slot: its load, and that of the other slots of its GPU.
    pub(super) share: Vec<f32>,
    pub(super) rest: Vec<f32>,
    pub(super) gpu_load: Vec<f32>,
    /// A tournament among the GPUs: entry `n` is the busier of `2n` and `2n + 1`, as a [`key`].
    bracket: Vec<u64>,
}

/// Orders by load, then by index. Loads are never negative, so their bits sort as they do.
fn key(load: f32, index: usize) -> u64 {
    u64::from(load.to_bits()) << 16 | index as u64
}

impl<'a> Board<'a> {
    pub(super) fn pack(problem: Problem<'a>, replicas: Vec<u16>) -> Self {
        Self::fill(problem, vec![VACANT; problem.slots()], replicas)
    }

    /// Puts the replicas that `row` lacks into its vacant slots, heaviest on the lightest GPU.
    pub(super) fn fill(problem: Problem<'a>, row: Vec<u16>, replicas: Vec<u16>) -> Self {
        let mut missing = replicas.clone();
        row.iter()
            .filter(|&&held| held != VACANT)
            .for_each(|&held| missing[usize::from(held)] -= 1);
        let (share, rest) = (vec![0.0; row.len()], vec![0.0; row.len()]);
        let (gpu_load, bracket) = (vec![0.0; problem.gpus], vec![0; 2 * problem.gpus]);
        let mut board = Self { problem, row, replicas, share, rest, gpu_load, bracket };
        board.refresh();

        let mut waiting: Vec<_> = (0..missing.len())
            .filter(|&expert| missing[expert] > 0)
            .map(|expert| key(problem.share(expert, board.replicas[expert]), expert))
            .collect();
        waiting.sort_unstable();
        let entry = |board: &Self, gpu: usize| {
            board.holds(gpu, VACANT).then(|| Reverse(key(board.gpu_load[gpu], gpu)))
        };
        let mut open: BinaryHeap<_> =
            (0..problem.gpus).filter_map(|gpu| entry(&board, gpu)).collect();
        let mut visited = Vec::new();
        for expert in waiting.into_iter().rev().map(|key| key as u16) {
            let mut left = missing[usize::from(expert)];
            while left > 0 {
                let Some(Reverse(lightest)) = open.pop() else { break };
                let gpu = usize::from(lightest as u16);
                visited.push(gpu);
                if !board.holds(gpu, expert) {
                    board.put(gpu, expert);
                    left -= 1;
                }
            }
            (0..left).for_each(|_| board.displace(expert));
            open.extend(visited.drain(..).filter_map(|gpu| entry(&board, gpu)));
        }
        board.refresh();
        board
    }

    fn put(&mut self, gpu: usize, expert: u16) {
        let slot = self.slots_of(gpu).find(|&slot| self.row[slot] == VACANT).expect("a vacancy");
        self.row[slot] = expert;
        self.gpu_load[gpu] += self.share_of(expert);
    }

    /// Places `expert` when every GPU with room has it: a full GPU passes one of its own along.
    fn displace(&mut self, expert: u16) {
        let gpus = || 0..self.problem.gpus;
        let open = gpus().find(|&gpu| self.holds(gpu, VACANT)).expect("replicas match slots");
        let slot = gpus()
            .filter(|&gpu| !self.holds(gpu, expert))
            .flat_map(|gpu| self.slots_of(gpu))
            .filter(|&slot| !self.holds(open, self.row[slot]))
            .min_by_key(|&slot| {
                (self.share_of(self.row[slot]) - self.share_of(expert)).abs().to_bits()
            })
            .expect("a full GPU has more experts than one with room");
        let passed = std::mem::replace(&mut self.row[slot], expert);
        self.refresh_gpu(slot / self.problem.width);
        self.put(open, passed);
    }

    fn share_of(&self, expert: u16) -> f32 {
        let replicas = self.replicas.get(usize::from(expert));
        replicas.map_or(0.0, |&replicas| self.problem.share(expert.into(), replicas))
    }

    fn refresh(&mut self) {
        (0..self.problem.gpus).for_each(|gpu| self.sum_gpu(gpu));
        (1..self.problem.gpus).rev().for_each(|entry| self.replay(entry));
    }

    fn refresh_gpu(&mut self, gpu: usize) {
        self.sum_gpu(gpu);
        let leaf = self.problem.gpus + gpu;
        (1..=leaf.ilog2()).for_each(|round| self.replay(leaf >> round));
    }

    fn replay(&mut self, entry: usize) {
        self.bracket[entry] = self.bracket[2 * entry].max(self.bracket[2 * entry + 1]);
    }

    /// Sums afresh, so that rounding errors never pile up.
    fn sum_gpu(&mut self, gpu: usize) {
        let mut total = 0.0;
        for slot in self.slots_of(gpu) {
            self.share[slot] = self.share_of(self.row[slot]);
            total += self.share[slot];
        }
        self.slots_of(gpu).for_each(|slot| self.rest[slot] = total - self.share[slot]);
        self.gpu_load[gpu] = total;
        self.bracket[self.problem.gpus + gpu] = key(total, gpu);
    }

    pub(super) fn slots_of(&self, gpu: usize) -> Range<usize> {
        gpu * self.problem.width..(gpu + 1) * self.problem.width
    }

    pub(super) fn holds(&self, gpu: usize, expert: u16) -> bool {
        self.row[self.slots_of(gpu)].contains(&expert)
    }

    /// The load of `slot`'s GPU if its expert gave up a replica elsewhere; `None` if it has just one.
    pub(super) fn merged_load(&self, slot: usize) -> Option<f32> {
        let expert = usize::from(self.row[slot]);
        let fewer = self.replicas[expert] - 1;
        (fewer > 0).then(|| self.rest[slot] + self.problem.share(expert, fewer))
    }

    pub(super) fn peak(&self) -> f32 {
        self.gpu_load[self.busiest()]
    }

    pub(super) fn busiest(&self) -> usize {
        usize::from(self.bracket[1] as u16)
    }

    pub(super) fn can_swap(&self, a: usize, b: usize) -> bool {
        let width = self.problem.width;
        let clashes = |from: usize, to: usize| {
            self.replicas[usize::from(self.row[from])] > 1 && self.holds(to / width, self.row[from])
        };
        a / width != b / width && !clashes(a, b) && !clashes(b, a)
    }

    pub(super) fn swap(&mut self, a: usize, b: usize) {
        self.row.swap(a, b);
        self.refresh_gpu(a / self.problem.width);
        self.refresh_gpu(b / self.problem.width);
    }

    /// Turns a spare replica into one of `expert`.
    pub(super) fn reassign(&mut self, slot: usize, expert: u16) {
        let donor = std::mem::replace(&mut self.row[slot], expert);
        self.replicas[usize::from(donor)] -= 1;
        self.replicas[usize::from(expert)] += 1;
        let is_changed = |held: u16| (held == donor) | (held == expert);
        for start in (0..self.row.len()).step_by(4 * LANES) {
            let block = start..self.row.len().min(start + 4 * LANES);
            if self.row[block.clone()].iter().fold(false, |any, &held| any | is_changed(held)) {
                for slot in block {
                    if is_changed(self.row[slot]) {
                        self.refresh_gpu(slot / self.problem.width);
                    }
                }
            }
        }
    }
}

/// Equal runs of GPUs, which a search visits in turn. A small problem has just one.
pub(super) struct Windows {
    gpus: usize,
    size: usize,
    count: usize,
    turn: usize,
}

impl Windows {
    pub(super) fn new(problem: Problem<'_>) -> Self {
        let size = WINDOW_SLOTS.div_ceil(problem.width).min(problem.gpus);
        Self { gpus: problem.gpus, size, count: problem.gpus.div_ceil(size), turn: 0 }
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    /// How many windows have been visited.
    pub(super) fn turns(&self) -> usize {
        self.turn
    }

    pub(super) fn advance(&mut self) -> Range<usize> {
        let start = (self.turn % self.count * self.size).min(self.gpus - self.size);
        self.turn += 1;
        start..start + self.size
    }
}

const LANES: usize = 16;

/// Calls `visit` with each index where `score` is above a bar, which `visit` may raise.
///
/// Few indices pass, so whole blocks are tested first, in a form that the compiler vectorises.
#[inline(always)]
pub(super) fn scan<const N: usize>(
    columns: [&[f32]; N],
    mut bar: f32,
    score: impl Fn([f32; N]) -> f32,
    mut visit: impl FnMut(usize, f32) -> f32,
) {
    let len = columns[0].len();
    for start in (0..len).step_by(LANES) {
        let mut scores = [f32::NEG_INFINITY; LANES];
        if start + LANES <= len {
            let block = columns.map(|column| &column[start..start + LANES]);
            for (lane, out) in scores.iter_mut().enumerate() {
                *out = score(std::array::from_fn(|column| block[column][lane]));
            }
        } else {
            for (out, index) in scores.iter_mut().zip(start..len) {
                *out = score(columns.map(|column| column[index]));
            }
        }
        if scores.iter().fold(false, |any, &score| any | (score > bar)) {
            for (lane, &score) in scores.iter().enumerate() {
                if score > bar {
                    bar = visit(start + lane, score);
                }
            }
        }
    }
}

/// `f32::max` without its care for NaN, which costs several instructions.
#[inline(always)]
pub(super) fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}
