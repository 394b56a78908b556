//! Finds a low peak from nothing: greedy packing, swaps, then other replica counts.

use super::{
    board::{Board, NOISE, Problem, Windows, larger, scan},
    exact,
};

/// A peak this close to the mean is as good as measured load can justify.
const CLOSE_ENOUGH: f32 = 1.0002;
/// Other replica counts are tried only while the peak is this far above the mean.
const WORTH_RECOUNTING: f32 = 1.003;
/// Slot pairs that a layer's search may look at. Work is counted, not timed, so ranks agree.
pub(super) const EFFORT: usize = 400_000;
/// Judging a change of replica counts reads every slot, so a search does that only so often.
const MAX_RECOUNTS: usize = 64;

/// The usual plan: spare slots to the heaviest replicas, and those to the lightest GPUs.
pub(super) fn greedy(problem: Problem<'_>) -> Board<'_> {
    let mut replicas = vec![1; problem.load.len()];
    problem.fit_replicas(&mut replicas);
    Board::pack(problem, replicas)
}

/// Improves on `board`. Work beyond plain swaps stops once the peak is down to `enough`.
pub(super) fn improve<'a>(mut board: Board<'a>, enough: f32, effort: &mut usize) -> Board<'a> {
    let problem = board.problem;
    // Greedy counts are the best there are when no two replicas share a GPU.
    if problem.width == 1 {
        return board;
    }
    let mut spent = polish(&mut board);
    if problem.slots() <= exact::MAX_SLOTS {
        if board.peak() > enough {
            spent += exact::solve(&mut board);
        }
    } else if problem.width == 2 {
        let mut paired =
            Board::pack(problem, recount_pairs(problem, board.replicas.clone(), enough));
        spent += polish(&mut paired) + EFFORT / 8;
        if paired.peak() < board.peak() {
            board = paired;
        }
    } else {
        let enough = enough.max(problem.mean() * WORTH_RECOUNTING);
        'search: while board.peak() > enough {
            let busiest = board.row[board.slots_of(board.busiest())].to_vec();
            for replicas in neighbours(problem, &board.replicas.clone(), &busiest) {
                if spent >= *effort {
                    break 'search;
                }
                let mut other = Board::pack(problem, replicas);
                spent += polish(&mut other) + 64 * problem.slots();
                if other.peak() < board.peak() - NOISE {
                    board = other;
                    continue 'search;
                }
            }
            break;
        }
    }
    *effort = effort.saturating_sub(spent);
    board
}

/// Swaps replicas off the busiest GPU while that helps, and returns the work done.
fn polish(board: &mut Board<'_>) -> usize {
    let problem = board.problem;
    let enough = problem.mean() * CLOSE_ENOUGH;
    let (mut windows, mut misses, mut work) = (Windows::new(problem), 0, 0);
    while board.peak() > enough
        && misses < windows.count()
        && windows.turns() < problem.slots().max(256)
    {
        let (gpu, others) = (board.busiest(), windows.advance());
        let slots = others.start * problem.width..others.end * problem.width;
        work += problem.width * slots.len();
        let columns = [&board.share[slots.clone()], &board.rest[slots.clone()]];
        let (mut best, mut bar) = (None, NOISE - board.gpu_load[gpu]);
        for a in board.slots_of(gpu) {
            let (share, rest) = (board.share[a], board.rest[a]);
            let lowness =
                |[other, others_rest]: [f32; 2]| -larger(rest + other, others_rest + share);
            scan(columns, bar, lowness, |nth, score| {
                if board.can_swap(a, slots.start + nth) {
                    (best, bar) = (Some((a, slots.start + nth)), score);
                }
                bar
            });
        }
        misses += 1;
        if let Some((a, b)) = best {
            board.swap(a, b);
            misses = 0;
        }
    }
    work
}

/// Counts that differ by one slot, given to one of `wanting` or to an extreme expert.
///
/// Light experts are candidates too: halving one makes two partners for heavy replicas.
fn neighbours<'a>(
    problem: Problem<'a>,
    replicas: &'a [u16],
    wanting: &[u16],
) -> impl Iterator<Item = Vec<u16>> + use<'a> {
    const DONORS: usize = 8;
    let experts = || 0..replicas.len();
    let share = |&expert: &usize| problem.share(expert, replicas[expert]).to_bits();
    let mut takers: Vec<_> = wanting.iter().map(|&expert| usize::from(expert)).collect();
    let lightest_whole = experts().filter(|&expert| replicas[expert] == 1).min_by_key(share);
    for extreme in [experts().max_by_key(share), lightest_whole].into_iter().flatten() {
        if !takers.contains(&extreme) {
            takers.push(extreme);
        }
    }
    takers.retain(|&expert| usize::from(replicas[expert]) < problem.gpus);
    let mut donors: Vec<_> = experts().filter(|&expert| replicas[expert] > 1).collect();
    donors.sort_by_key(|&expert| problem.share(expert, replicas[expert] - 1).to_bits());
    let pairs: Vec<_> = (donors.iter().take(DONORS))
        .flat_map(|&donor| takers.iter().map(move |&taker| (donor, taker)))
        .filter(|(donor, taker)| donor != taker)
        .collect();
    pairs.into_iter().map(|(donor, taker)| {
        let mut changed = replicas.to_vec();
        changed[donor] -= 1;
        changed[taker] += 1;
        changed
    })
}

/// With two slots a GPU, heaviest-with-lightest is the best packing, so counts are cheap to judge.
///
/// Changes `replicas` a slot at a time until that packing's peak is `enough` or stops falling.
pub(super) fn recount_pairs(problem: Problem<'_>, mut replicas: Vec<u16>, enough: f32) -> Vec<u16> {
    let mut ranked = Ranked::new(problem, &replicas);
    let mut scratch = Ranked(Vec::new());
    for _ in 0..MAX_RECOUNTS {
        let (peak, pair) = ranked.busiest_pair();
        if peak <= enough {
            break;
        }
        let mut best = (peak - NOISE, None);
        for changed in neighbours(problem, &replicas, &pair) {
            scratch.0.clone_from(&ranked.0);
            scratch.recount(problem, &replicas, &changed);
            let peak = scratch.peak();
            if peak < best.0 {
                best = (peak, Some(changed));
            }
        }
        let Some(changed) = best.1 else { break };
        ranked.recount(problem, &replicas, &changed);
        replicas = changed;
    }
    replicas
}

/// Every replica's load, as bits, and its expert, lightest first.
struct Ranked(Vec<(u32, u16)>);

impl Ranked {
    fn new(problem: Problem<'_>, replicas: &[u16]) -> Self {
        let mut ranked = Vec::with_capacity(problem.slots());
        for (expert, &count) in replicas.iter().enumerate() {
            ranked.extend(std::iter::repeat_n(Self::entry(problem, expert, count), count.into()));
        }
        ranked.sort_unstable();
        Self(ranked)
    }

    fn entry(problem: Problem<'_>, expert: usize, count: u16) -> (u32, u16) {
        (problem.share(expert, count).to_bits(), expert as u16)
    }

    fn recount(&mut self, problem: Problem<'_>, old: &[u16], new: &[u16]) {
        for (expert, (&old, &new)) in old.iter().zip(new).enumerate().filter(|(_, (a, b))| a != b) {
            let [gone, come] = [old, new].map(|count| Self::entry(problem, expert, count));
            let at = self.0.partition_point(|&entry| entry < gone);
            self.0.drain(at..at + usize::from(old));
            let at = self.0.partition_point(|&entry| entry < come);
            self.0.splice(at..at, std::iter::repeat_n(come, new.into()));
        }
    }

    fn pairs(&self) -> impl Iterator<Item = (f32, [u16; 2])> + '_ {
        let (light, heavy) = self.0.split_at(self.0.len() / 2);
        let pairs = heavy.iter().rev().zip(light);
        pairs.map(|(a, b)| (f32::from_bits(a.0) + f32::from_bits(b.0), [a.1, b.1]))
    }

    fn peak(&self) -> f32 {
        f32::from_bits(self.pairs().map(|(load, _)| load.to_bits()).max().unwrap_or(0))
    }

    fn busiest_pair(&self) -> (f32, [u16; 2]) {
        self.pairs().max_by_key(|(load, _)| load.to_bits()).expect("there is a GPU")
    }
}
