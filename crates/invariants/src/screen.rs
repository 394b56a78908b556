//! The audit's first pass, which only decides whether anything is wrong.
//!
//! If a pool of `total` ids lists `total` ids and none is missing, then none is doubled or out of
//! range. So it is enough to count the ids and to mark them, without looking at earlier marks.

use std::ops::RangeInclusive;

use crate::{Holdings, Ledger, Owner, PoolFigures, PoolKind, RowUse, figures::Term};

/// Larger pools go straight to the second pass, whose memory follows the ids listed. A corrupt
/// total therefore costs no huge allocation.
const MAX_IDS: u32 = 1 << 28;
/// Ids are tested for being consecutive this many at a time.
const BLOCK: usize = 16;

/// A stretch of a list of ids.
enum Part<'a> {
    /// Ids that count up or down by one, which can be handled all at once.
    Run(RangeInclusive<usize>),
    Scattered(&'a [u32]),
}

/// The stretch at the front of `ids`, whose first block spans exactly as many ids as it holds.
fn front_part(ids: &[u32]) -> (usize, Part<'_>) {
    let first = ids[0];
    let is_on_course = |at: usize| ids.get(at).is_some_and(|id| id.abs_diff(first) as usize == at);
    // Guess the end from a few probes, so that checking the guess is one loop without branches.
    let mut last = ids.len() - 1;
    if !is_on_course(last) {
        last = BLOCK - 1;
        while is_on_course(last + BLOCK) {
            last += BLOCK;
        }
        for jump in [8, 4, 2, 1] {
            last += jump * usize::from(is_on_course(last + jump));
        }
    }
    let ids = &ids[..=last];
    let stride = if first < ids[last] { 1 } else { u32::MAX };
    let steps = ids[1..].iter().zip(ids).map(|(next, id)| next.wrapping_sub(*id));
    let is_run = steps.fold(0, |strays, step| strays | (step ^ stride)) == 0;
    let run = first.min(ids[last]) as usize..=first.max(ids[last]) as usize;
    (ids.len(), if is_run { Part::Run(run) } else { Part::Scattered(ids) })
}

#[inline]
fn for_each_part<'a>(mut ids: &'a [u32], mut visit: impl FnMut(Part<'a>)) {
    let may_be_run = |block: &[u32; BLOCK]| block[0].abs_diff(block[BLOCK - 1]) == BLOCK as u32 - 1;
    while let Some(block) = ids.first_chunk() {
        if may_be_run(block) {
            let (len, part) = front_part(ids);
            visit(part);
            ids = &ids[len..];
        } else {
            visit(Part::Scattered(block));
            ids = &ids[BLOCK..];
        }
    }
    visit(Part::Scattered(ids));
}

/// One bit for each id, which keeps a million of them in the second-level cache.
#[derive(Debug, Default)]
struct Marks(Vec<u64>);

impl Marks {
    /// Unmarks `1..=total`. The other bits are set, so that marking them changes nothing.
    fn reset(&mut self, total: usize) {
        self.0.clear();
        self.0.resize(total / 64, 0);
        self.0.push(u64::MAX << (total % 64) << 1);
        self.0[0] |= 1;
    }

    fn mark(&mut self, ids: &[u32]) {
        let words = self.0.as_mut_slice();
        for_each_part(
            ids,
            #[inline(always)]
            |part| match part {
                Part::Scattered(ids) => {
                    for &id in ids {
                        if let Some(word) = words.get_mut(id as usize / 64) {
                            *word |= 1 << (id % 64);
                        }
                    }
                }
                Part::Run(run) => {
                    let (start, last) = run.into_inner();
                    let (head, tail) = (u64::MAX << (start % 64), u64::MAX >> (63 - last % 64));
                    match words.get_mut(start / 64..=last / 64) {
                        Some([word]) => *word |= head & tail,
                        Some([first, between @ .., last]) => {
                            *first |= head;
                            between.fill(u64::MAX);
                            *last |= tail;
                        }
                        _ => {}
                    }
                }
            },
        );
    }

    fn all_set(&self) -> bool {
        self.0.iter().fold(u64::MAX, |all, word| all & word) == u64::MAX
    }

    /// Clears the mark of `id`, and tells whether it was set.
    fn take(&mut self, id: u32) -> bool {
        let (word, bit) = (&mut self.0[id as usize / 64], 1 << (id % 64));
        std::mem::replace(word, *word & !bit) & bit != 0
    }
}

/// Locks minus readers, for each id and in all.
///
/// Sixteen bits are exact while no id has more locks than they can hold: a balance that wraps to
/// zero then has too many readers, none can have too few, and so the sum over all ids shows it.
#[derive(Debug, Default)]
struct LockBalance {
    by_id: Vec<u16>,
    sum: i64,
    /// Whether `by_id` may hold anything but zeros. A clean audit leaves it ready for the next.
    touched: bool,
}

impl LockBalance {
    fn reset(&mut self) {
        if std::mem::take(&mut self.touched) {
            self.by_id.clear();
        }
        self.sum = 0;
    }

    /// False if an id is above `total`.
    fn add(&mut self, total: u32, change: i32, ids: &[u32]) -> bool {
        if ids.is_empty() {
            return true;
        }
        self.by_id.resize(total as usize + 1, 0);
        self.touched = true;
        self.sum += i64::from(change) * ids.len() as i64;
        let by_id = self.by_id.as_mut_slice();
        let add = |balance: &mut u16| *balance = balance.wrapping_add(change as u16);
        let mut in_range = true;
        for_each_part(ids, |part| match part {
            Part::Run(run) => {
                in_range &= by_id.get_mut(run).map(|run| run.iter_mut().for_each(add)).is_some()
            }
            Part::Scattered(ids) => {
                in_range &= ids.iter().all(|&id| by_id.get_mut(id as usize).map(add).is_some())
            }
        });
        in_range
    }

    fn settles(&mut self) -> bool {
        self.touched = self.touched && self.by_id.iter().fold(0, |any, balance| any | balance) != 0;
        !self.touched && self.sum == 0
    }
}

#[derive(Debug, Default)]
struct Tally {
    figures: Option<PoolFigures>,
    counts: [u64; 6],
    marks: Marks,
    locks: LockBalance,
}

impl Tally {
    fn is_clean(&mut self) -> bool {
        self.figures.is_none_or(|figures| {
            figures.balanced()
                && figures.terms().map(u64::from) == self.counts
                && self.marks.all_set()
                && self.locks.settles()
        })
    }
}

/// Buffers that outlive an audit, so that the next one allocates nothing.
#[derive(Debug, Default)]
pub(crate) struct Screen {
    pools: [Tally; PoolKind::ALL.len()],
    /// Rows that are free or in use. No row may be here twice.
    rows: Vec<u32>,
    suspect: bool,
}

impl Screen {
    /// True only if the second pass would find nothing.
    pub(crate) fn is_clean(&mut self, holdings: &dyn Holdings, reported: &[PoolFigures]) -> bool {
        self.pools.iter_mut().for_each(|tally| tally.figures = None);
        self.rows.clear();
        self.suspect = false;
        holdings.list(self);
        let agrees = |figures: &PoolFigures| {
            let listed = self.pools[figures.pool as usize].figures;
            figures.balanced() && listed.is_none_or(|listed| listed == *figures)
        };
        !self.suspect
            && reported.iter().all(agrees)
            && self.pools.iter_mut().all(Tally::is_clean)
            && self.rows_are_distinct()
    }

    /// Uses up the marks of a clean pool of rows, which are all set.
    fn rows_are_distinct(&mut self) -> bool {
        let Tally { figures, marks, .. } = &mut self.pools[PoolKind::Rows as usize];
        figures.is_none_or(|pool| {
            self.rows.iter().all(|row| (1..=pool.total).contains(row) && marks.take(*row))
        })
    }

    fn claim(&mut self, pool: PoolKind, term: Term, ids: &[u32]) {
        let tally = &mut self.pools[pool as usize];
        self.suspect |= tally.figures.is_none();
        if !self.suspect {
            tally.counts[term as usize] += ids.len() as u64;
            tally.marks.mark(ids);
        }
    }

    fn add_locks(&mut self, pool: PoolKind, change: i32, ids: &[u32]) {
        let Tally { figures, locks, .. } = &mut self.pools[pool as usize];
        self.suspect =
            self.suspect || !figures.is_some_and(|pool| locks.add(pool.total, change, ids));
    }
}

impl Ledger for Screen {
    fn pool(&mut self, figures: &PoolFigures) {
        let tally = &mut self.pools[figures.pool as usize];
        self.suspect |= tally.figures.is_some() || figures.total > MAX_IDS;
        if !self.suspect {
            tally.figures = Some(*figures);
            tally.counts = [0; 6];
            tally.marks.reset(figures.total as usize);
            tally.locks.reset();
        }
    }

    fn free(&mut self, pool: PoolKind, ids: &[u32]) {
        if pool == PoolKind::Rows {
            self.rows.extend_from_slice(ids);
        }
        self.claim(pool, Term::Available, ids);
    }

    fn owned(&mut self, pool: PoolKind, owner: Owner, ids: &[u32]) {
        self.claim(pool, owner.term(), ids);
    }

    fn cached(&mut self, pool: PoolKind, _node: u64, locks: u32, ids: &[u32]) {
        self.claim(pool, Term::of_cached(locks), ids);
        match u16::try_from(locks) {
            Ok(0) => {}
            Ok(locks) => self.add_locks(pool, locks.into(), ids),
            Err(_) => self.suspect = true,
        }
    }

    fn borrowed(&mut self, pool: PoolKind, _owner: Owner, ids: &[u32]) {
        self.add_locks(pool, -1, ids);
    }

    fn row(&mut self, _owner: Owner, row: RowUse) {
        self.suspect |= !row.lengths_in_order();
        self.rows.push(row.row);
    }

    fn broken_tree(&mut self, _node: u64, _what: &str) {
        self.suspect = true;
    }
}
