//! The adaptive policy: recency, plus a grace for each class of page that is learned from reuse.
//!
//! [`marks`] samples each served path, and [`history`] remembers the samples long after their
//! pages have gone. A sample's class is how often it has been seen, and how much of its last
//! request was new. [`reuse`] turns the ages at which each class comes back into graces. Those
//! apply only while an imaginary cache that follows them beats an imaginary LRU ([`trial`]).
//!
//! Time is counted in tokens inserted and scaled by the size of the cache, so no constant depends
//! on a rate of traffic. Only exactly rounded arithmetic is used, so ranks agree.

mod cohorts;
mod history;
mod marks;
mod reuse;
mod trial;

use std::{fmt, ops::Range};

use batchloom_pool_alloc::{PageCount, PageSize};

use self::{
    cohorts::Cohorts,
    history::{History, Sighting},
    marks::Mark,
    reuse::Reuse,
    trial::Trial,
};
use super::{EvictionPolicy, Learner, Rank, Usage, Visit};

/// Seen once, twice, up to 4, 8 or 16 times, or more often.
const COUNTS: usize = 6;
/// The request brought far fewer, fewer or more new tokens than is usual.
const NOVELTIES: usize = 3;
const CLASSES: usize = COUNTS * NOVELTIES;
const NO_GRACE: u8 = CLASSES as u8;
type PerClass = [f32; CLASSES];

/// Epochs in a turnover: the time in which as many tokens are inserted as the cache holds.
const TURNOVER: usize = 16;
/// The greatest age that is studied.
const HORIZON: usize = 16 * TURNOVER;
/// The history takes half a byte for each cached token, of which the tree needs over four.
const TOKENS_PER_BYTE: u64 = 2;
/// Samples in a running mean.
const SMOOTHING: f32 = 256.0;

#[derive(Default)]
pub(super) struct Adaptive {
    /// The tokens that the cache holds when it has to evict, smoothed.
    room: f32,
    /// Made at the first eviction, so that a cache with room to spare pays nothing.
    study: Option<Box<Study>>,
    graces: [u64; CLASSES],
}

struct Study {
    /// The size of cache that epochs and the history are scaled to.
    scale: f32,
    page: PageSize,
    epoch_tokens: u64,
    /// When the current epoch began.
    epoch_start: Option<u64>,
    /// Epochs since the lifetimes were worked out.
    stale: usize,
    history: History,
    cohorts: Cohorts,
    reuse: Reuse,
    lifetimes: PerClass,
    trial: Trial,
    /// The mean of a request's new tokens.
    usual_new: f32,
    marks: Vec<Mark>,
    counts: Vec<u8>,
}

impl fmt::Debug for Adaptive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Adaptive").field("graces", &self.graces).finish_non_exhaustive()
    }
}

impl EvictionPolicy for Adaptive {
    fn rank(&self, usage: &Usage) -> Rank {
        Rank(usage.last_used, 0)
    }

    fn learner(&mut self) -> Option<&mut dyn Learner> {
        Some(self)
    }
}

impl Learner for Adaptive {
    fn note_pressure(&mut self, held: PageCount, page: PageSize) {
        let held = held.0 as f32 * page.get() as f32;
        self.room =
            if self.study.is_some() { self.room + (held - self.room) / SMOOTHING } else { held };
        let suits = |study: &Study| (study.scale / 2.0..=study.scale * 2.0).contains(&self.room);
        if !self.study.as_deref().is_some_and(suits) {
            (self.study, self.graces) = (Some(Box::new(Study::new(self.room, page))), [0; CLASSES]);
        }
    }

    fn is_active(&self) -> bool {
        self.study.is_some()
    }

    fn classify(&mut self, now: u64, path: &mut [Visit<'_>]) {
        let Some(study) = &mut self.study else { return };
        if study.advance(now, self.room) {
            let tokens = if study.trial.is_won() { study.epoch_tokens as f32 } else { 0.0 };
            self.graces = study.lifetimes.map(|epochs| (epochs * tokens) as u64);
        }
        study.observe(path);
    }

    /// A remnant too short to have marks of its own owes its class to the tokens before it, and
    /// would keep them cached whatever became of theirs.
    fn reclassify(&self, rest: Range<usize>) -> Option<u8> {
        (rest.len() <= marks::widest_gap(rest.start)).then_some(NO_GRACE)
    }

    fn graces(&self) -> &[u64] {
        &self.graces
    }
}

impl Study {
    fn new(scale: f32, page: PageSize) -> Self {
        Self {
            scale,
            page,
            epoch_tokens: (scale as u64 / TURNOVER as u64).max(1),
            epoch_start: None,
            stale: 0,
            history: History::with_bytes((scale as u64 / TOKENS_PER_BYTE).max(1) as usize),
            cohorts: Cohorts::new(),
            reuse: Reuse::default(),
            lifetimes: [0.0; CLASSES],
            trial: Trial::default(),
            usual_new: 0.0,
            marks: Vec::new(),
            counts: Vec::new(),
        }
    }

    /// Ends the epochs that are over, and says whether there were any.
    fn advance(&mut self, now: u64, room: f32) -> bool {
        let start = self.epoch_start.get_or_insert(now);
        if now - *start < self.epoch_tokens {
            return false;
        }
        let passed = (now - *start) / self.epoch_tokens;
        *start += passed * self.epoch_tokens;
        let passed = passed.min(HORIZON as u64) as usize;
        let epochs = passed as f32;
        self.cohorts.advance(passed);
        self.reuse.wait(&self.cohorts, epochs);

        self.stale += passed;
        if self.stale >= TURNOVER {
            self.lifetimes = self.reuse.lifetimes(room, self.usual_new.max(1.0));
            self.reuse.fade(self.stale as f32);
            self.stale = 0;
        }
        self.trial.advance(&self.cohorts, epochs, &self.lifetimes, room);
        true
    }

    fn observe(&mut self, path: &mut [Visit<'_>]) {
        let unit = marks::unit(self.page);
        let tokens = |doublings: u8| (unit << doublings) as f32;
        marks::sample(path, unit, &mut self.marks);
        let known = |mark: &Mark| {
            let cached = path[mark.visit].hits.min(u8::MAX.into()) as u8;
            self.history.count(mark.hash, self.cohorts.epoch()).saturating_add(1).max(cached)
        };
        self.counts.clear();
        self.counts.extend(self.marks.iter().map(known));
        let marks = || self.marks.iter().zip(self.counts.iter().copied());

        let new: f32 =
            marks().filter(|&(_, count)| count == 1).map(|(mark, _)| tokens(mark.doublings)).sum();
        self.usual_new +=
            (new - self.usual_new) / if self.usual_new > 0.0 { SMOOTHING } else { 1.0 };
        let novelty = u8::from(new > self.usual_new / 4.0) + u8::from(new > self.usual_new);
        let class_of = |count: u32| {
            let doublings = u32::BITS - count.saturating_sub(1).leading_zeros();
            doublings.min(COUNTS as u32 - 1) as u8 * NOVELTIES as u8 + novelty
        };

        let epoch = self.cohorts.epoch();
        for (mark, count) in marks() {
            let (class, tokens) = (class_of(count.into()), tokens(mark.doublings));
            let sighting = Sighting::new(epoch, count, class, mark.doublings);
            let (old, same) = self.history.replace(mark.hash, sighting);
            let was = usize::from(old.class);
            if old.count > 0
                && let Some(age) =
                    self.cohorts.remove(old.epoch, was, (unit << old.doublings) as f32)
                && same
            {
                self.reuse.hit(was, age, tokens);
                self.trial.hit(was, age, tokens);
            }
            self.cohorts.add(class.into(), tokens);
            self.reuse.arrive(class.into(), tokens);
        }
        self.trial.end_request();

        path.iter_mut().for_each(|visit| visit.class = class_of(visit.hits));
        for (mark, count) in marks() {
            let visit = &mut path[mark.visit];
            if count > 1 {
                (visit.class, visit.tail) = (class_of(count.into()), None);
            } else if visit.tail.is_none() && visit.class != class_of(1) {
                // The known part may reach almost to this mark, and losing it would cost hits.
                visit.tail = Some((mark.offset - self.page.get() as usize, class_of(1)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn study() -> Study {
        Study::new(1600.0, PageSize::new(64).unwrap())
    }

    #[test]
    fn an_epoch_is_a_sixteenth_of_the_cache() {
        let mut study = study();
        let ended = [1000, 1099, 1150, 1199, 1520].map(|now| study.advance(now, 1600.0));
        assert_eq!((ended, study.cohorts.epoch()), ([false, false, true, false, true], 5));
    }

    #[test]
    fn a_class_tells_how_often_a_prefix_was_seen_and_how_much_was_new() {
        let mut study = study();
        let mut class = |first, pages: u32| {
            let tokens = Vec::from_iter(first..first + 64 * pages);
            let mut path = [Visit { tokens: &tokens, context: 0, hits: 1, class: 0, tail: None }];
            study.observe(&mut path);
            (path[0].class / NOVELTIES as u8, path[0].class % NOVELTIES as u8)
        };
        assert_eq!(
            [class(0, 8), class(1, 1), class(2, 3), class(3, 9)].map(|it| it.1),
            [1, 0, 1, 2]
        );
        assert_eq!([(); 4].map(|()| class(0, 8)), [(1, 0), (2, 0), (2, 0), (3, 0)]);
    }

    #[test]
    fn only_a_short_remnant_loses_its_grace() {
        let policy = Adaptive { graces: [1; CLASSES], ..Adaptive::default() };
        let grace = |rest| policy.reclassify(rest).map(|it| policy.graces().get(usize::from(it)));
        assert_eq!([grace(800..900), grace(800..901)], [Some(None), None]);
    }
}
