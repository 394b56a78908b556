//! A policy that has passed every rule.

use std::fmt;

use crate::{Alignment, Bucket, Field, Ladder, PolicyError, Reason};

/// Batch limits that agree with each other. Only [`Settings::validate`](crate::Settings::validate)
/// makes one, so with graphs on, every batch up to the request limit has a bucket.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Policy {
    pub(crate) model: String,
    pub(crate) max_running_requests: u32,
    pub(crate) ladder: Option<Ladder>,
    pub(crate) compile_cap: Option<u32>,
    pub(crate) model_buffer_bs: Option<u32>,
}

/// Why a batch runs without a graph.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Eager {
    /// The policy has no graphs.
    #[error("graphs are off")]
    GraphsOff,
    /// No bucket is large enough.
    #[error("a batch of {batch} is above the largest bucket, {top}")]
    AboveTop {
        /// The batch's size.
        batch: u32,
        /// The largest bucket.
        top: u32,
    },
}

/// Something that is allowed, but is probably a mistake.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Warning {
    /// Capturing or replaying the largest bucket would overrun the model's buffers.
    GraphCapAboveBuffer {
        /// The largest bucket.
        cap: u32,
        /// How many requests the buffers hold.
        buffer: u32,
    },
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::GraphCapAboveBuffer { cap, buffer } = self;
        write!(
            f,
            "cuda_graph_max_bs, {cap}, is above model_buffer_bs, {buffer}: \
             a padded batch could overrun the model's buffers"
        )
    }
}

impl Policy {
    /// The request limit.
    pub fn max_running_requests(&self) -> u32 {
        self.max_running_requests
    }

    /// The buckets to capture, or `None` with graphs off.
    pub fn ladder(&self) -> Option<&Ladder> {
        self.ladder.as_ref()
    }

    /// Whether the graph for a bucket of `size` is to be compiled too.
    pub fn compiles(&self, size: u32) -> bool {
        self.compile_cap.is_some_and(|cap| size <= cap)
    }

    /// The bucket that a batch of `requests` is padded to, in constant time.
    #[inline]
    pub fn bucket(&self, requests: u32) -> Result<Bucket, Eager> {
        let ladder = self.ladder.as_ref().ok_or(Eager::GraphsOff)?;
        ladder
            .bucket(requests)
            .ok_or_else(|| Eager::AboveTop { batch: requests, top: ladder.top() })
    }

    /// What the operator should be told, although the policy is valid.
    pub fn warnings(&self) -> Vec<Warning> {
        let sizes = self.ladder.as_ref().map(Ladder::top).zip(self.model_buffer_bs);
        let overrun = sizes.filter(|(cap, buffer)| cap > buffer);
        overrun
            .map(|(cap, buffer)| Warning::GraphCapAboveBuffer { cap, buffer })
            .into_iter()
            .collect()
    }

    /// This policy with [`Ladder::aligned`] buckets. Fails if they no longer reach the request limit.
    pub fn aligned(&self, alignment: Alignment) -> Result<Self, PolicyError> {
        let Some(ladder) = &self.ladder else { return Ok(self.clone()) };
        let running = self.max_running_requests;
        let named = |error| PolicyError { model: Some(self.model.clone()), ..error };
        let ladder = ladder.aligned(alignment, running).map_err(named)?;
        if ladder.top() < running {
            let enough = u64::from(running).next_multiple_of(alignment.multiple());
            let message = format!(
                "the largest aligned bucket, {}, is below max_running_requests, {running}; \
                 a cuda_graph_max_bs of {enough} would cover it",
                ladder.top()
            );
            return Err(named(Field::CudaGraphBs.fails(Reason::BelowRunning, message).into()));
        }
        Ok(Self { ladder: Some(ladder), model: self.model.clone(), ..*self })
    }
}
