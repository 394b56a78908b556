//! Tries the learned lifetimes against LRU, in two imaginary caches, on reuse that came after they
//! were learned.

use super::{CLASSES, HORIZON, PerClass, TURNOVER, cohorts::Cohorts};

/// Epochs over which a result loses most of its weight.
const MEMORY: f32 = (8 * TURNOVER) as f32;
/// To be followed, the lifetimes must lead by this share of LRU's hits, and by this many standard
/// deviations on top. They are dropped as soon as they trail.
const MARGIN: f32 = 0.02;
const DEVIATIONS: f32 = 1.5;
/// A test that is repeated for long enough passes by chance. So up to this many more deviations are
/// asked of lifetimes that have lacked the margin for much of the last `PATIENCE` epochs.
const MORE_DEVIATIONS: f32 = 3.0;
const PATIENCE: f32 = 4.0 * MEMORY;

#[derive(Debug, Default)]
pub(super) struct Trial {
    learned: Shadow,
    lru: Shadow,
    /// Fading sums of LRU's hit tokens, of how many more the other got, and of that squared.
    lru_hits: f32,
    lead: f32,
    lead_squared: f32,
    request_lead: f32,
    /// The share of recent epochs in which the lead was within the margin. It starts at zero.
    failing: f32,
    won: bool,
}

impl Trial {
    pub(super) fn is_won(&self) -> bool {
        self.won
    }

    pub(super) fn hit(&mut self, class: usize, age: usize, tokens: f32) {
        let lru = self.lru.share(class, age) * tokens;
        self.lru_hits += lru;
        self.request_lead += self.learned.share(class, age) * tokens - lru;
    }

    /// A request's pages are hit or missed together, so they are one sample.
    pub(super) fn end_request(&mut self) {
        let lead = std::mem::take(&mut self.request_lead);
        self.lead += lead;
        self.lead_squared += lead * lead;
    }

    pub(super) fn advance(
        &mut self,
        cohorts: &Cohorts,
        epochs: f32,
        lifetimes: &PerClass,
        room: f32,
    ) {
        self.learned.evict(cohorts, epochs, lifetimes, room);
        self.lru.evict(cohorts, epochs, &[0.0; CLASSES], room);
        let margin = MARGIN * self.lru_hits;
        let doubt = (DEVIATIONS + MORE_DEVIATIONS * self.failing) * self.lead_squared.sqrt();
        self.won = self.lead > if self.won { 0.0 } else { margin + doubt };
        self.failing +=
            (f32::from(self.lead <= margin) - self.failing) * epochs / (PATIENCE + epochs);

        let kept = MEMORY / (MEMORY + epochs);
        self.lru_hits *= kept;
        self.lead *= kept;
        self.lead_squared *= kept * kept;
    }
}

/// A cache that holds, of each class, the tokens up to some age.
#[derive(Debug)]
struct Shadow {
    reach: PerClass,
}

impl Default for Shadow {
    fn default() -> Self {
        Self { reach: [HORIZON as f32; CLASSES] }
    }
}

impl Shadow {
    /// The share of a cohort that it holds.
    fn share(&self, class: usize, age: usize) -> f32 {
        (self.reach[class] + 1.0 - age as f32).clamp(0.0, 1.0)
    }

    /// Evicts as the tree would with these `graces`. What has gone does not come back.
    fn evict(&mut self, cohorts: &Cohorts, epochs: f32, graces: &PerClass, room: f32) {
        let limit = HORIZON as f32;
        let reach = |shift: f32| -> PerClass {
            let most = |class: usize| (self.reach[class] + epochs).min(limit);
            std::array::from_fn(|class| (graces[class] + shift).max(0.0).min(most(class)))
        };
        let (mut shift, mut step) = (-limit, limit);
        while step > 0.1 {
            if cohorts.within(&reach(shift + step)) <= room {
                shift += step;
            }
            step /= 2.0;
        }
        self.reach = reach(shift);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn idle(trial: &mut Trial, epochs: f32) {
        trial.advance(&Cohorts::new(), epochs, &[0.0; CLASSES], 1.0);
    }

    /// Whether a lead of `lead` tokens wins, beside 1,000 hits and a standard deviation of 10.
    fn wins(mut trial: Trial, lead: f32) -> bool {
        (trial.lru_hits, trial.lead, trial.lead_squared) = (1000.0, lead, 100.0);
        idle(&mut trial, 1.0);
        trial.is_won()
    }

    #[test]
    fn the_lead_that_wins_grows_with_failure_and_is_zero_once_won() {
        let after_failing = || {
            let mut trial = Trial::default();
            idle(&mut trial, 512.0);
            trial
        };
        let won = || Trial { won: true, ..Trial::default() };
        assert_eq!([34.0, 36.0].map(|lead| wins(Trial::default(), lead)), [false, true]);
        assert_eq!([49.0, 51.0].map(|lead| wins(after_failing(), lead)), [false, true]);
        assert_eq!([-1.0, 1.0].map(|lead| wins(won(), lead)), [false, true]);
    }

    #[test]
    fn results_halve_in_eight_turnovers() {
        let mut trial = Trial { lru_hits: 8.0, lead: 4.0, lead_squared: 16.0, ..Trial::default() };
        idle(&mut trial, 128.0);
        assert_eq!([trial.lru_hits, trial.lead, trial.lead_squared], [4.0, 2.0, 4.0]);
    }
}
