//! Why a runtime could not start, or could not go on.

use batchloom_batch_policy::PolicyError;
use batchloom_capturer::{CreateError, hidden::HiddenError};
use batchloom_invariants::{Violation, watchdog::BadTimeout};
use batchloom_prefix_cache::SequenceError;

use crate::RequestId;

/// A failure of the engine's own worker.
pub type WorkerError = Box<dyn std::error::Error + Send + Sync>;

/// A setting is out of range, or cannot go with another.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{key} {problem}")]
pub struct SettingsError {
    /// The field of [`Settings`](crate::Settings).
    pub key: &'static str,
    /// What is wrong with it, as the rest of a sentence.
    pub problem: String,
}

/// Why a runtime or an engine could not be built.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant")]
pub enum BootstrapError {
    #[error(transparent)]
    Settings(#[from] SettingsError),
    #[error(transparent)]
    Policy(#[from] PolicyError),
    #[error("capture cannot start")]
    Capture(#[from] CreateError),
    #[error("expert load balancing cannot start")]
    Eplb(#[from] batchloom_eplb::Error),
    #[error(transparent)]
    Timeout(#[from] BadTimeout),
    #[error("the watchdog's thread cannot start")]
    Thread(#[source] std::io::Error),
    #[error("the worker failed to start")]
    Worker(#[source] WorkerError),
}

/// Why a step could not be planned or committed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant")]
pub enum RuntimeError {
    /// A check failed in strict mode. The runtime serves no further, and repeats this error.
    #[error(transparent)]
    Violation(#[from] Box<Violation>),
    #[error("no step is in flight")]
    NoStep,
    #[error("the step has {entries} entries, but its output has {outputs}")]
    OutputCount { entries: usize, outputs: usize },
    #[error("request {request} got {got} tokens from a step that gives it {least} to {most}")]
    TokenCount { request: RequestId, got: usize, least: u32, most: u32 },
    #[error("request {0} is not receiving KV")]
    NoTransfer(RequestId),
    #[error("cannot flush while there are requests")]
    Busy,
    #[error("the worker did not capture the hidden states")]
    Hidden(#[from] HiddenError),
    /// The sequence API refused a call of the scheduler's, which means that state is corrupt.
    #[error("the scheduler lost track of a sequence")]
    Sequence(#[from] SequenceError),
    #[error("expert load balancing is off")]
    NoBalancer,
    #[error("expert load balancing failed")]
    Eplb(#[from] batchloom_eplb::Error),
    #[error("the worker failed")]
    Worker(#[source] WorkerError),
}
