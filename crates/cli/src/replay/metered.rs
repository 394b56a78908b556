//! Wraps the simulated worker, to tell its time from the control plane's and to count batch sizes.

use std::time::{Duration, Instant};

use batchloom_eplb::Transfers;
use batchloom_runtime::{
    Batch, Dimensions, Hooks, Model, ModelWorker, RequestId, StepOutput, TransferEnd, WorkerError,
    sim::SimWorker,
};

#[derive(Debug)]
pub(super) struct Metered {
    pub sim: SimWorker,
    /// Real time spent on the model's side.
    pub busy: Duration,
    /// How many decode steps had each batch size.
    pub steps_by_size: Vec<u64>,
}

impl Metered {
    pub(super) fn new(sim: SimWorker) -> Self {
        Self { sim, busy: Duration::ZERO, steps_by_size: Vec::new() }
    }

    fn timed<T>(&mut self, work: impl FnOnce(&mut SimWorker) -> T) -> T {
        let start = Instant::now();
        let result = work(&mut self.sim);
        self.busy += start.elapsed();
        result
    }
}

impl ModelWorker for Metered {
    fn model(&self) -> Model {
        self.sim.model()
    }

    fn allocate(&mut self, dimensions: &Dimensions) -> Result<(), WorkerError> {
        self.sim.allocate(dimensions)
    }

    fn launch(&mut self, batch: &Batch, hooks: Hooks<'_>) -> Result<(), WorkerError> {
        if batch.is_decode() {
            let size = batch.entries().len();
            self.steps_by_size.resize(self.steps_by_size.len().max(size + 1), 0);
            self.steps_by_size[size] += 1;
        }
        self.timed(|sim| sim.launch(batch, hooks))
    }

    fn wait(&mut self, output: &mut StepOutput) -> Result<(), WorkerError> {
        self.sim.wait(output)
    }

    fn poll_transfer(&mut self) -> Result<Option<(RequestId, TransferEnd)>, WorkerError> {
        if self.sim.next_transfer().is_none_or(|end| Some(end) > self.sim.now()) {
            return Ok(None);
        }
        self.timed(SimWorker::poll_transfer)
    }

    fn move_experts(&mut self, layer: usize, transfers: &Transfers) -> Result<(), WorkerError> {
        self.timed(|sim| sim.move_experts(layer, transfers))
    }

    fn now(&self) -> Option<Duration> {
        self.sim.now()
    }
}
