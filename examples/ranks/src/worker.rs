//! One rank's model: the simulated worker's attention, and MoE layers spread over all ranks.

use std::time::Duration;

use anyhow::{Result, ensure};
use batchloom_runtime::{
    Batch, Dimensions, Hooks, Model, ModelWorker, StepOutput, WorkerError,
    eplb::{Expert, Gpu, Manager, Placement, Transfers},
    sim::SimWorker,
};

use crate::{Fault, link::Live, weights::Weights};

#[derive(Debug)]
pub(crate) struct Worker {
    attention: SimWorker,
    first_placement: Placement,
    rank: Gpu,
    fault: Option<Fault>,
    pub weights: Weights,
    pub chunks: u64,
}

/// Stands in for the router: skewed towards a few experts, which change every 32 requests.
fn choose(request: u64, position: u32, layer: usize, experts: usize) -> Expert {
    let mix = |value: u64| (value * 31 + layer as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 54;
    let skewed = (mix(request << 20 | u64::from(position)).pow(3) * experts as u64) >> 30;
    Expert(((mix(request / 32) + skewed) % experts as u64) as u32)
}

impl Worker {
    pub(crate) fn load(placement: Placement, rank: Gpu, fault: Option<Fault>) -> Self {
        let (attention, weights) = (SimWorker::default(), Weights::load(&placement, rank));
        Self { attention, first_placement: placement, rank, fault, weights, chunks: 0 }
    }

    /// The live ranks take turns at the tokens. Each rank counts only those that reach its own
    /// slots, so no rank knows the whole load until they sum it.
    fn run_experts(&self, batch: &Batch, manager: &mut Manager) -> Result<()> {
        let placement = manager.placement().clone();
        let topology = placement.topology();
        let senders = Vec::from_iter(topology.live_gpus());
        for layer in 0..placement.layers().len() {
            let mut counts = vec![0; topology.slots()];
            let tokens = batch.entries().iter().flat_map(|entry| {
                (entry.start.0..entry.end().0).map(|position| (entry.request.0, position))
            });
            for ((request, position), &sender) in tokens.zip(senders.iter().cycle()) {
                let expert = choose(request, position, layer, placement.experts());
                let slot = manager.dispatch()[layer].slot(sender, expert);
                ensure!(self.weights.holds(layer, slot, expert), "a token missed its expert");
                counts[slot.index()] += u32::from(topology.gpu_of(slot) == self.rank);
            }
            manager.record(layer, &counts)?;
        }
        Ok(())
    }
}

impl ModelWorker for Worker {
    fn model(&self) -> Model {
        Model { placement: Some(self.first_placement.clone()), ..Model::default() }
    }

    fn allocate(&mut self, dimensions: &Dimensions) -> Result<(), WorkerError> {
        self.attention.allocate(dimensions)
    }

    fn launch(&mut self, batch: &Batch, hooks: Hooks<'_>) -> Result<(), WorkerError> {
        Live.agree("batches", batch)?;
        self.attention.launch(batch, Hooks::default())?;
        Ok(self.run_experts(batch, hooks.experts.ok_or("rebalancing is off")?)?)
    }

    fn wait(&mut self, output: &mut StepOutput) -> Result<(), WorkerError> {
        self.attention.wait(output)
    }

    fn move_experts(&mut self, layer: usize, transfers: &Transfers) -> Result<(), WorkerError> {
        Live.agree("plans", &(layer, transfers))?;
        let flip = u8::from(self.fault == Some(Fault::Bytes));
        self.weights.apply(layer, transfers, |bytes| bytes[bytes.len() - 1] ^= flip);
        self.chunks += 1;
        Ok(self.weights.verify()?)
    }

    /// Ranks must pass their runtimes the same times, so none may read its own clock.
    fn now(&self) -> Option<Duration> {
        self.attention.now()
    }
}
