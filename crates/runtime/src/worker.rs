//! What an [`Engine`](crate::Engine) needs from the code that runs the model.

use std::time::Duration;

use batchloom_capturer::{Capturer, hidden::HiddenCapturer};
use batchloom_eplb::{Manager, Transfers};
use batchloom_prefix_cache::Token;

use crate::{Batch, Dimensions, Model, RequestId, StepOutput, WorkerError};

/// Where a forward pass hands over what is being recorded. Each is `None` while its feature is off.
#[derive(Debug, Default)]
pub struct Hooks<'a> {
    /// For [`capturer::hook`](batchloom_capturer::hook), with a row for each token of the batch.
    /// Rows of padding may follow.
    pub topk: Option<&'a mut Capturer>,
    /// For [`capturer::hidden::hook`](batchloom_capturer::hidden::hook).
    pub hidden: Option<&'a mut HiddenCapturer<f32>>,
    /// Has the dispatch tables, and counts the tokens that each slot gets.
    pub experts: Option<&'a mut Manager>,
}

/// How one of the [transfers](Batch::transfers) ended. The sender writes nothing after it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TransferEnd {
    /// The KV is in place. The token is the first of the output, if the entry
    /// [samples](crate::Entry::samples).
    Done(Option<Token>),
    /// The KV will not come, so the request ends.
    Failed,
}

/// A loaded model on its device.
pub trait ModelWorker {
    /// Describes the model. Bootstrap asks before it sizes the pools, and again before it captures
    /// graphs.
    fn model(&self) -> Model;

    /// Allocates the KV pools and the page tables.
    fn allocate(&mut self, dimensions: &Dimensions) -> Result<(), WorkerError>;

    /// Captures the decode graph for batches of `requests`. The largest comes first, so that the
    /// others can reuse its memory. [`Batch::padding`] is a batch to run for it.
    fn capture_graph(&mut self, requests: u32, hooks: Hooks<'_>) -> Result<(), WorkerError> {
        let _ = (requests, hooks);
        Ok(())
    }

    /// Starts a step. With overlap, it is called again before [`wait`](Self::wait).
    fn launch(&mut self, batch: &Batch, hooks: Hooks<'_>) -> Result<(), WorkerError>;

    /// Waits for the oldest step, and puts its tokens into `output`, which is empty.
    fn wait(&mut self, output: &mut StepOutput) -> Result<(), WorkerError>;

    /// A transfer that has ended, if there is one. It does not block.
    fn poll_transfer(&mut self) -> Result<Option<(RequestId, TransferEnd)>, WorkerError> {
        Ok(None)
    }

    /// Moves one layer's expert weights, after the steps launched so far and before the next.
    fn move_experts(&mut self, layer: usize, transfers: &Transfers) -> Result<(), WorkerError> {
        let _ = (layer, transfers);
        Err("this worker cannot move expert weights".into())
    }

    /// The time, for a worker with a clock of its own, such as one that all ranks agree on.
    fn now(&self) -> Option<Duration> {
        None
    }
}
