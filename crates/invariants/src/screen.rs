//! The audit's first pass, which only decides whether anything is wrong.
//!
//! If a pool of `total` ids lists `total` ids and none is missing, then none is doubled or out of
//! range. So it is enough to count the ids and to mark them, without looking at earlier marks.

use crate::{Holdings, Ledger, Owner, PoolFigures, PoolKind, RowUse, figures::Term};

/// Larger pools go straight to the second pass, whose memory follows the ids listed. A corrupt
/// total therefore costs no huge allocation.
pub(crate) const MAX_IDS: u32 = 1 << 26;
/// Ids are tested for being consecutive this many at a time.
const RUN: usize = 16;

/// The lowest id of `ids`, if they count up or down by one.
#[inline]
fn run_start(ids: &[u32; RUN]) -> Option<u32> {
    let (first, last) = (ids[0], ids[RUN - 1]);
    if first.abs_diff(last) != RUN as u32 - 1 {
        return None;
    }
    let stride = if first < last { 1 } else { u32::MAX };
    let strays = ids[1..]
        .iter()
        .zip(ids)
        .fold(0, |strays, (next, id)| strays | (next.wrapping_sub(*id) ^ stride));
    (strays == 0).then_some(first.min(last))
}

#[derive(Debug, Default)]
struct Tally {
    figures: Option<PoolFigures>,
    counts: [u64; 6],
    /// One mark for each of `0..=total`. Mark 0 absorbs whatever is out of range.
    seen: Vec<bool>,
    /// Locks minus readers, as the difference from the previous id, so that a run of ids is two
    /// updates. It is all zeros after a clean audit, and needs no clearing then.
    lock_steps: Vec<u32>,
    nonzero_lock_steps: usize,
}

impl Tally {
    fn open(&mut self, figures: &PoolFigures) {
        self.figures = Some(*figures);
        self.counts = [0; 6];
        self.seen.clear();
        self.seen.resize(figures.total as usize + 1, false);
        if self.nonzero_lock_steps != 0 {
            self.lock_steps.clear();
            self.nonzero_lock_steps = 0;
        }
    }

    fn claim(&mut self, term: Term, ids: &[u32]) {
        self.counts[term as usize] += ids.len() as u64;
        let seen = self.seen.as_mut_slice();
        let mark_each = |seen: &mut [bool], ids: &[u32]| {
            for &id in ids {
                if let Some(mark) = seen.get_mut(id as usize) {
                    *mark = true;
                }
            }
        };
        let (chunks, rest) = ids.as_chunks::<RUN>();
        for chunk in chunks {
            match run_start(chunk).and_then(|start| seen.get_mut(start as usize..)?.get_mut(..RUN))
            {
                Some(marks) => marks.fill(true),
                None => mark_each(seen, chunk),
            }
        }
        mark_each(seen, rest);
    }

    /// Adds `locks`, which wraps to subtract, to each id. False if an id is out of range.
    fn add_locks(&mut self, locks: u32, ids: &[u32]) -> bool {
        if self.lock_steps.len() <= self.seen.len() {
            self.lock_steps.resize(self.seen.len() + 1, 0);
        }
        let steps = &mut self.lock_steps[..=self.seen.len()];
        let mut nonzero = self.nonzero_lock_steps;
        let mut in_range = true;
        let mut add_run = |start: u32, len: usize| {
            let Some([first, .., end]) = steps.get_mut(start as usize..=start as usize + len)
            else {
                in_range = false;
                return;
            };
            for (step, change) in [(first, locks), (end, locks.wrapping_neg())] {
                nonzero -= usize::from(*step != 0);
                *step = step.wrapping_add(change);
                nonzero += usize::from(*step != 0);
            }
        };
        let (chunks, rest) = ids.as_chunks::<RUN>();
        for chunk in chunks {
            match run_start(chunk) {
                Some(start) => add_run(start, RUN),
                None => chunk.iter().for_each(|&id| add_run(id, 1)),
            }
        }
        rest.iter().for_each(|&id| add_run(id, 1));
        self.nonzero_lock_steps = nonzero;
        in_range
    }

    fn is_clean(&self) -> bool {
        self.figures.is_none_or(|figures| {
            figures.balanced()
                && figures.terms().map(u64::from) == self.counts
                && self.nonzero_lock_steps == 0
                && self.seen[1..].iter().fold(true, |all, &mark| all & mark)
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
            && self.pools.iter().all(Tally::is_clean)
            && self.rows_are_distinct()
    }

    /// Uses up the marks of a clean pool of rows, where all but mark 0 are set.
    fn rows_are_distinct(&mut self) -> bool {
        let tally = &mut self.pools[PoolKind::Rows as usize];
        let mut take = |&row: &u32| tally.seen.get_mut(row as usize).is_some_and(std::mem::take);
        tally.figures.is_none() || self.rows.iter().all(&mut take)
    }

    fn tally(&mut self, pool: PoolKind) -> Option<&mut Tally> {
        let tally = &mut self.pools[pool as usize];
        self.suspect |= tally.figures.is_none();
        (!self.suspect).then_some(tally)
    }

    fn claim(&mut self, pool: PoolKind, term: Term, ids: &[u32]) {
        if let Some(tally) = self.tally(pool) {
            tally.claim(term, ids);
        }
    }

    fn add_locks(&mut self, pool: PoolKind, locks: u32, ids: &[u32]) {
        self.suspect = !self.tally(pool).is_some_and(|tally| tally.add_locks(locks, ids));
    }
}

impl Ledger for Screen {
    fn pool(&mut self, figures: &PoolFigures) {
        let tally = &mut self.pools[figures.pool as usize];
        self.suspect |= tally.figures.is_some() || figures.total > MAX_IDS;
        if !self.suspect {
            tally.open(figures);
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
        if locks > 0 {
            self.add_locks(pool, locks, ids);
        }
    }

    fn borrowed(&mut self, pool: PoolKind, _owner: Owner, ids: &[u32]) {
        self.add_locks(pool, 1u32.wrapping_neg(), ids);
    }

    fn row(&mut self, _owner: Owner, row: RowUse) {
        self.suspect |= !row.lengths_in_order();
        self.rows.push(row.row);
    }

    fn broken_tree(&mut self, _node: u64, _what: &str) {
        self.suspect = true;
    }
}
