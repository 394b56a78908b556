//! How long simulated work takes.

use std::time::Duration;

use crate::{SettingsError, dimensions::require};

/// A step's time is the sum of these terms. The defaults suggest a mid-sized model on one GPU.
#[derive(Debug, Clone, Copy, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
pub struct CostModel {
    /// For any step. The default is 10,000.
    pub step_us: f64,
    /// For each token that is prefilled, here or on another machine. The default is 16.
    pub prefill_token_us: f64,
    /// For each token that is decoded, drafts included. The default is 30.
    pub decode_token_us: f64,
    /// For each earlier token that a request attends to. The default is 0.005.
    pub context_token_us: f64,
}

impl Default for CostModel {
    fn default() -> Self {
        Self {
            step_us: 10_000.0,
            prefill_token_us: 16.0,
            decode_token_us: 30.0,
            context_token_us: 0.005,
        }
    }
}

/// The tokens that a step's time depends on.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Load {
    pub prefill: u64,
    pub decode: u64,
    pub context: u64,
}

impl CostModel {
    pub(super) fn check(&self) -> Result<(), SettingsError> {
        [
            ("cost.step_us", self.step_us),
            ("cost.prefill_token_us", self.prefill_token_us),
            ("cost.decode_token_us", self.decode_token_us),
            ("cost.context_token_us", self.context_token_us),
        ]
        .into_iter()
        .try_for_each(|(key, us)| {
            require(
                (0.0..=1e9).contains(&us),
                key,
                format_args!("must be from 0 to 1e9, but is {us}"),
            )
        })
    }

    pub(super) fn time(&self, load: Load) -> Duration {
        let us = self.step_us
            + self.prefill_token_us * load.prefill as f64
            + self.decode_token_us * load.decode as f64
            + self.context_token_us * load.context as f64;
        Duration::from_nanos((us * 1e3) as u64)
    }
}
