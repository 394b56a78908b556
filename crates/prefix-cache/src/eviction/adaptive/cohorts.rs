//! Counts remembered tokens by class and age.

use super::{CLASSES, HORIZON, PerClass};

/// Tokens by the epoch of their last sighting.
#[derive(Debug)]
pub(super) struct Cohorts {
    epoch: u16,
    ring: Box<[PerClass]>,
    /// For each age, the tokens younger than that when the last epoch ended.
    younger: Box<[PerClass]>,
}

impl Cohorts {
    pub(super) fn new() -> Self {
        let zeros = |len| vec![[0.0; CLASSES]; len].into();
        Self { epoch: 0, ring: zeros(HORIZON), younger: zeros(HORIZON + 1) }
    }

    pub(super) fn epoch(&self) -> u16 {
        self.epoch
    }

    pub(super) fn add(&mut self, class: usize, tokens: f32) {
        self.ring[usize::from(self.epoch) % HORIZON][class] += tokens;
    }

    /// Returns the tokens' age, unless they are past the horizon.
    pub(super) fn remove(&mut self, epoch: u16, class: usize, tokens: f32) -> Option<usize> {
        let age = Some(self.epoch.wrapping_sub(epoch).into()).filter(|&age| age < HORIZON)?;
        let cohort = &mut self.ring[usize::from(epoch) % HORIZON][class];
        *cohort = (*cohort - tokens).max(0.0);
        Some(age)
    }

    /// Ends the epoch, and lets `epochs - 1` more go by.
    pub(super) fn advance(&mut self, epochs: usize) {
        let mut sum = [0.0; CLASSES];
        for (age, younger) in self.younger[1..].iter_mut().enumerate() {
            let cohort = &self.ring[usize::from(self.epoch).wrapping_sub(age) % HORIZON];
            sum.iter_mut().zip(cohort).for_each(|(sum, tokens)| *sum += tokens);
            *younger = sum;
        }
        for _ in 0..epochs {
            self.epoch = self.epoch.wrapping_add(1);
            self.ring[usize::from(self.epoch) % HORIZON] = [0.0; CLASSES];
        }
    }

    pub(super) fn younger(&self, age: usize) -> &PerClass {
        &self.younger[age]
    }

    /// The tokens that are younger than their class's `reach`.
    pub(super) fn within(&self, reach: &PerClass) -> f32 {
        let tokens = reach.iter().enumerate().map(|(class, &reach)| {
            let age = (reach as usize).min(HORIZON - 1);
            let (below, above) = (self.younger[age][class], self.younger[age + 1][class]);
            below + (above - below) * (reach - age as f32)
        });
        tokens.sum()
    }
}
