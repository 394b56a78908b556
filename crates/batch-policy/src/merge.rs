//! Lays an operator's overrides over a stage's defaults.

use crate::{Field, Ladder, MAX_BUCKET, PolicyError, Settings, Value};

/// What one stage of a pipeline asks for, before the operator has a say.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Stage {
    /// The request limit.
    pub max_running_requests: Value,
    /// The graph cap. If null, it follows the merged request limit.
    pub cuda_graph_max_bs: Value,
    /// The compile cap. If null, it follows the merged request limit.
    pub torch_compile_max_bs: Value,
    /// Any other settings. The three limits and a bucket list have no effect here.
    pub defaults: Settings,
}

impl Stage {
    /// A stage whose caps follow its request limit.
    pub fn new(max_running_requests: impl Into<Value>) -> Self {
        Self { max_running_requests: max_running_requests.into(), ..Self::default() }
    }

    /// The settings that result from `overrides`, with default buckets unless a list is among them.
    ///
    /// Stops at the first limit that is not a positive integer. Whether the limits agree with each
    /// other is left to [`Settings::validate`].
    pub fn merge(&self, overrides: &Settings) -> Result<Settings, PolicyError> {
        let resolve = |field: Field, staged: &Value, unset: Option<i128>| match (
            overrides.get(field),
            staged,
            unset,
        ) {
            (None, Value::Null, Some(running)) => Ok(running),
            (given, ..) => field.positive(field.integer(given.unwrap_or(staged))?),
        };
        let running = resolve(Field::MaxRunningRequests, &self.max_running_requests, None)?;
        let graph_cap = resolve(Field::CudaGraphMaxBs, &self.cuda_graph_max_bs, Some(running))?;
        let compile_cap =
            resolve(Field::TorchCompileMaxBs, &self.torch_compile_max_bs, Some(running))?;
        let buckets = match overrides.get(Field::CudaGraphBs) {
            Some(buckets) => buckets.clone(),
            None => {
                let cap = Field::CudaGraphMaxBs.up_to(graph_cap, MAX_BUCKET)?;
                Value::from(&Ladder::decode(cap)?)
            }
        };
        let mut merged = self.defaults.clone();
        merged.0.extend(overrides.0.clone());
        Ok(merged
            .with(Field::MaxRunningRequests, running)
            .with(Field::CudaGraphMaxBs, graph_cap)
            .with(Field::TorchCompileMaxBs, compile_cap)
            .with(Field::CudaGraphBs, buckets))
    }
}
