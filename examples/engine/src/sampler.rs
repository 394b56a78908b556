//! Chooses the next token from a row of logits.

use anyhow::{Context, Result, ensure};
use batchloom_runtime::{pool_alloc::TokenCount, prefix_cache::Token};
use rand::{
    SeedableRng,
    distr::{Distribution, weighted::WeightedIndex},
    rngs::StdRng,
};

/// How a request's tokens are chosen. The default is greedy.
#[derive(Debug, Clone, Copy, Default)]
pub struct Sampler {
    temperature: f32,
    seed: u64,
}

impl Sampler {
    /// A temperature of 0 is greedy.
    pub fn new(temperature: f32, seed: u64) -> Result<Self> {
        let is_valid = temperature.is_finite() && temperature >= 0.0;
        ensure!(is_valid, "the temperature must be 0 or more, but is {temperature}");
        Ok(Self { temperature, seed })
    }

    /// The token for `position`, and the highest logit.
    ///
    /// Each draw depends on the seed and the position alone, so that neither batching nor a step
    /// that the runtime discards can change a request's output.
    pub fn sample(&self, logits: &[f32], position: TokenCount) -> Result<(Token, f32)> {
        let best = (0..).zip(logits).reduce(|best, next| if next.1 > best.1 { next } else { best });
        let (best, &top) = best.context("the vocabulary is empty")?;
        ensure!(top.is_finite(), "the model produced a logit of {top}");
        if self.temperature == 0.0 {
            return Ok((best, top));
        }
        let mut seed = [0; 32];
        seed[..8].copy_from_slice(&self.seed.to_le_bytes());
        seed[8..12].copy_from_slice(&position.0.to_le_bytes());
        let weights = logits.iter().map(|logit| f64::from((logit - top) / self.temperature).exp());
        let token = WeightedIndex::new(weights)?.sample(&mut StdRng::from_seed(seed));
        Ok((token as Token, top))
    }
}
