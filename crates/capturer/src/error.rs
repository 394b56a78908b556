//! Why a capturer refuses a call.

use std::ops::Range;

use thiserror::Error;

use crate::StepId;

/// A layout or capturer cannot be created. Nothing was allocated.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
#[allow(missing_docs, reason = "each message describes its variant")]
pub enum CreateError {
    #[error("{0} must be above zero")]
    Zero(&'static str),
    #[error("{0} is too large")]
    TooLarge(&'static str),
    #[error("layer {layer} is out of order, repeated, or not one of the model's {layers}")]
    BadLayer { layer: usize, layers: usize },
    #[error("indexer capture needs an attention-TP size of 1, not {0}")]
    AttentionTp(usize),
    #[error("capture needs {needed_bytes} bytes, but its budget is {budget_bytes}")]
    OverBudget { needed_bytes: u64, budget_bytes: u64 },
    #[error("the system refused {0} bytes for captured rows")]
    OutOfMemory(u64),
}

/// A step's rows cannot be recorded.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
#[allow(missing_docs, reason = "each message describes its variant")]
pub enum StepError {
    #[error("the step has {tokens} tokens, but staging holds {limit}")]
    TooManyTokens { tokens: usize, limit: usize },
    #[error("{0} steps are in flight already; commit the oldest first")]
    TooManySteps(usize),
    #[error("slot {slot} is outside the store's {slots}")]
    BadSlot { slot: u32, slots: usize },
    #[error("this rank's share of the batch is not the step's {slots} slots")]
    BadRankSlice { slots: usize },
    #[error("no step has begun")]
    NoStep,
    #[error("{0} is not the oldest step in flight")]
    OutOfOrder(StepId),
    #[error("layer {0} makes no top-k choice in this model")]
    UnknownLayer(usize),
    #[error("layer {0} was never captured in this step")]
    MissingLayer(usize),
    #[error("rows are {width} wide, but k is {k} with {shared} fused shared experts")]
    BadWidth { width: usize, k: usize, shared: usize },
    #[error("{what} has {len} elements, which does not fit the {needed} needed")]
    BadLength { what: &'static str, len: usize, needed: usize },
    #[error("token {token} of the step chose {value} in layer {layer}; ids are below {limit}")]
    BadValue { token: usize, layer: usize, value: i32, limit: u32 },
}

/// A request cannot have its rows kept.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
#[allow(missing_docs, reason = "each message describes its variant")]
pub enum OpenError {
    #[error("rows are wanted from position {start}, beyond the prompt's {prompt_tokens} tokens")]
    StartBeyondPrompt { start: usize, prompt_tokens: usize },
    /// Waiting will not help: refuse the request.
    #[error("the request's rows need {needed_bytes} bytes, but requests share {limit_bytes}")]
    NeverFits { needed_bytes: u64, limit_bytes: u64 },
    /// Try again when another request has finished.
    #[error("the request's rows need {needed_bytes} bytes, but only {free_bytes} are free now")]
    Wait { needed_bytes: u64, free_bytes: u64 },
    #[error("the system refused {0} bytes for the request's rows")]
    OutOfMemory(u64),
}

/// Rows cannot be read.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
#[allow(missing_docs, reason = "each message describes its variant")]
pub enum ReadError {
    /// No row was recorded for these positions, or the bounded pool has dropped it.
    #[error("no rows were captured for positions {positions:?}")]
    Missing { positions: Vec<Range<usize>> },
    #[error("{pages} pages do not reach {tokens} tokens")]
    ShortPageTable { pages: usize, tokens: usize },
    #[error("rows are wanted up to position {end}, but the request reserved up to {limit}")]
    BeyondReservation { end: usize, limit: usize },
    #[error("the request was opened on another capturer")]
    OtherCapturer,
    #[error("the system refused {0} bytes for the rows")]
    OutOfMemory(u64),
}
