//! Estimates when each class is reused, and shares the cache out by hits for the room taken.

use std::ops::Range;

use super::{CLASSES, HORIZON, NOVELTIES, PerClass, TURNOVER, cohorts::Cohorts};

/// The ages, in epochs, at which one span ends and the next begins.
const EDGES: [usize; 21] =
    [0, 2, 4, 6, 8, 12, 16, 20, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, HORIZON];
const SPANS: usize = EDGES.len() - 1;
/// The first span that classes are compared on. Any policy gets the hits before it, and they would
/// drown the rest.
const CONTESTED: usize = 2;
/// Epochs over which an observation loses most of its weight.
const MEMORY: f32 = (64 * TURNOVER) as f32;
/// Requests' worth of hits that it takes to set a group of classes, or one class, apart.
const GROUP_PRIOR: f32 = 2.0;
const CLASS_PRIOR: f32 = 8.0;

static SPAN_OF_AGE: [u8; HORIZON] = {
    let (mut spans, mut age, mut span) = ([0; HORIZON], 0, 0);
    while age < HORIZON {
        span += (age == EDGES[span + 1]) as usize;
        spans[age] = span as u8;
        age += 1;
    }
    spans
};

/// Sums that fade with time, all in tokens.
#[derive(Debug, Default)]
pub(super) struct Reuse {
    /// Seen again, by span of age.
    hits: [PerClass; SPANS],
    /// Waiting to be seen again, times the epochs waited.
    exposure: [PerClass; SPANS],
    arrivals: PerClass,
    epochs: f32,
}

/// Keeping a class until `age` instead of the step before.
struct Step {
    class: usize,
    age: usize,
    /// For each token of the class: its chance of a hit, and the epochs for which it takes room.
    hits: f32,
    stay: f32,
}

impl Reuse {
    pub(super) fn arrive(&mut self, class: usize, tokens: f32) {
        self.arrivals[class] += tokens;
    }

    pub(super) fn hit(&mut self, class: usize, age: usize, tokens: f32) {
        self.hits[usize::from(SPAN_OF_AGE[age])][class] += tokens;
    }

    pub(super) fn wait(&mut self, cohorts: &Cohorts, epochs: f32) {
        self.epochs += epochs;
        for (exposure, ages) in self.exposure.iter_mut().zip(EDGES.windows(2)) {
            let ends = cohorts.younger(ages[0]).iter().zip(cohorts.younger(ages[1]));
            exposure.iter_mut().zip(ends).for_each(|(sum, (a, b))| *sum += (b - a) * epochs);
        }
    }

    pub(super) fn fade(&mut self, epochs: f32) {
        let kept = MEMORY / (MEMORY + epochs);
        let sums = self.hits.iter_mut().chain(&mut self.exposure).chain([&mut self.arrivals]);
        // Flushed to zero, because subnormal numbers are slow.
        sums.flatten().for_each(|sum| *sum = if *sum > 1e-3 { *sum * kept } else { 0.0 });
        self.epochs *= kept;
    }

    /// For how many epochs to keep each class, to get the most hits from `room` tokens. One request
    /// brings about `sample` tokens, which says how much evidence a sum holds.
    pub(super) fn lifetimes(&self, room: f32, sample: f32) -> PerClass {
        // The rate of reuse by age for all classes. An age not yet seen is given the benefit of the
        // doubt, and less of it the older it is, which is LRU.
        let pooled: [f32; SPANS] = std::array::from_fn(|span| {
            let sum = |tokens: &PerClass| tokens.iter().sum::<f32>();
            let assumed = 4.0 * sample * EDGES[span + 1] as f32;
            (sum(&self.hits[span]) + sample) / (sum(&self.exposure[span]) + assumed)
        });
        // How much more than `prior` predicts some classes were reused. Little evidence moves it
        // little.
        let refine = |prior: f32, classes: Range<usize>, weight: f32| {
            let cells = classes.flat_map(|class| (CONTESTED..SPANS).map(move |span| (span, class)));
            let (seen, expected) = cells.fold((0.0, 0.0), |(seen, expected), (span, class)| {
                (
                    seen + self.hits[span][class],
                    expected + pooled[span] * self.exposure[span][class],
                )
            });
            prior * (seen + weight) / (prior * expected + weight)
        };
        let repeated = refine(1.0, NOVELTIES..CLASSES, GROUP_PRIOR * sample);
        let mut steps = Vec::with_capacity(CLASSES * SPANS);
        for first in (0..CLASSES).step_by(NOVELTIES) {
            let (group, prior) =
                (first..first + NOVELTIES, if first == 0 { 1.0 } else { repeated });
            let prior = refine(prior, group.clone(), GROUP_PRIOR * sample);
            for class in group.filter(|&class| self.arrivals[class] > 0.0) {
                let appeal = refine(prior, class..class + 1, CLASS_PRIOR * sample);
                let rates = pooled.map(|rate| rate * appeal);
                self.add_steps(class, &rates, CLASS_PRIOR * sample, &mut steps);
            }
        }
        steps.sort_by(|a, b| (b.hits / b.stay).total_cmp(&(a.hits / a.stay)));

        let (mut lifetimes, mut left) = ([0.0f32; CLASSES], room);
        for Step { class, age, stay, .. } in steps {
            let needed = stay * self.arrivals[class] / self.epochs;
            let lifetime = &mut lifetimes[class];
            *lifetime += (age as f32 - *lifetime).max(0.0) * (left / needed).min(1.0);
            left -= needed;
            if left <= 0.0 {
                break;
            }
        }
        lifetimes
    }

    /// Adds steps of falling worth. A poor span is merged with the better ones that it leads to.
    fn add_steps(&self, class: usize, prior: &[f32; SPANS], weight: f32, steps: &mut Vec<Step>) {
        let (first, mut waiting) = (steps.len(), 1.0);
        for (span, prior) in prior.iter().enumerate() {
            let (seen, expected) = (self.hits[span][class], prior * self.exposure[span][class]);
            let rate = prior * (seen + weight) / (expected + weight);
            let width = (EDGES[span + 1] - EDGES[span]) as f32;
            let stay = waiting * width / (1.0 + rate * width);
            let mut step = Step { class, age: EDGES[span + 1], hits: rate * stay, stay };
            waiting = (waiting - step.hits).max(1e-6);
            while steps.len() > first
                && let Some(last) = steps.pop_if(|it| it.hits * step.stay <= step.hits * it.stay)
            {
                (step.hits, step.stay) = (step.hits + last.hits, step.stay + last.stay);
            }
            steps.push(step);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In each epoch, 100 tokens of each class arrive. Class 0 never comes back, and class 3 all
    /// comes back at the age of 11.
    fn studied() -> Reuse {
        let (mut reuse, mut cohorts) = (Reuse::default(), Cohorts::new());
        for epoch in 0..1000u16 {
            for class in [0, 3] {
                cohorts.add(class, 100.0);
                reuse.arrive(class, 100.0);
            }
            if let Some(born) = epoch.checked_sub(11) {
                reuse.hit(3, cohorts.remove(born, 3, 100.0).unwrap(), 100.0);
            }
            cohorts.advance(1);
            reuse.wait(&cohorts, 1.0);
        }
        reuse
    }

    #[test]
    fn room_goes_to_the_class_that_comes_back_until_it_does() {
        let lifetimes = |room| studied().lifetimes(room, 100.0);
        let [half, quarter] = [500.0, 250.0].map(lifetimes);
        assert_eq!([half[0], quarter[0]], [0.0; 2]);
        assert!((5.5..6.5).contains(&half[3]) && half[3] == 2.0 * quarter[3], "{half:?}");
        assert!(lifetimes(1100.0)[3] >= 12.0);
    }

    #[test]
    fn evidence_halves_in_64_turnovers() {
        let mut reuse = studied();
        reuse.fade(1024.0);
        assert_eq!((reuse.arrivals[3], reuse.epochs), (50_000.0, 500.0));
    }
}
