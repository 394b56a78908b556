//! The [`ModelWorker`]: turns the runtime's batches into forward passes.

use std::{
    collections::{HashMap, VecDeque},
    iter,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use batchloom_runtime::{
    Batch, DeviceMemory, Dimensions, Hooks, Model, ModelShape, ModelWorker, PageTable, RequestId,
    StepOutput, Work, WorkerError, capturer,
    eplb::{Placement, Topology, Transfers},
    pool_alloc::PoolId,
    prefix_cache::Token,
};
use candle_core::utils::with_threadpool;

use crate::{
    Sampler,
    attention::{Attention, KvCache, PagedBatch},
    config::Config,
    model::{Input, Transformer},
    weights,
};

/// What the worker has done.
#[derive(Debug, Clone, Copy, Default)]
pub struct Counters {
    /// Time in forward passes, sampling and copies of weights.
    pub(crate) model_time: Duration,
    /// Prefills that stopped short of their prompt's end.
    pub chunks: u64,
    /// Decodes of a token that the runtime had not seen yet.
    pub overlapped_decodes: u64,
    /// Tokens that only filled a bucket.
    pub padding_tokens: u64,
    /// Expert slots that were given other weights.
    pub slots_written: u64,
}

/// The worker's side of a request.
#[derive(Debug, Default)]
pub(crate) struct Generation {
    pub(crate) sampler: Sampler,
    pub(crate) prompt_len: usize,
    /// The highest logit at each output position.
    pub(crate) top_logits: Vec<f32>,
    /// The input of an overlapped decode.
    newest: Token,
}

impl Generation {
    pub(crate) fn new(sampler: Sampler, prompt_len: usize) -> Self {
        Self { sampler, prompt_len, ..Self::default() }
    }
}

#[derive(Debug)]
pub(crate) struct Worker {
    pub(crate) transformer: Transformer,
    pub(crate) generations: HashMap<RequestId, Generation>,
    pub(crate) counters: Counters,
    description: Model,
    caches: Vec<KvCache>,
    /// The page table and its page size, from `allocate` on.
    table: Option<(PageTable, u32)>,
    /// A CPU computes a step as it is launched. Its output waits here, as it would on a device.
    outputs: VecDeque<StepOutput>,
}

impl Worker {
    pub(crate) fn load(
        name: &str,
        config: Config,
        paths: &[PathBuf],
        topology: Option<&Topology>,
    ) -> Result<Self> {
        let layers = config.num_hidden_layers.get();
        let (mut placement, mut routed_experts) = (None, None);
        if let Some((routing, topology)) = config.routing().zip(topology) {
            let (top_k, experts) = (routing.top_k, routing.experts.try_into()?);
            routed_experts =
                Some(capturer::Layout::routed_experts(layers, 0..layers, top_k, experts)?);
            placement = Some(Placement::trivial(topology, layers, routing.experts)?);
        }
        let (total, free_before_load) = host_memory();
        let transformer = Transformer::load(config, placement.as_ref(), &weights::read(paths)?)
            .with_context(|| format!("the weights of {name} do not match its config.json"))?;
        let free_after_load = host_memory().1;

        let config = &transformer.config;
        let (kv_heads, head_dim) = (config.kv_heads().try_into()?, config.head_dim().try_into()?);
        let attention =
            batchloom_runtime::Attention::Gqa { kv_heads, key_dim: head_dim, value_dim: head_dim };
        let description = Model {
            name: name.into(),
            context_len: Some(config.max_position_embeddings),
            shape: Some(ModelShape::new(layers.try_into()?, attention, size_of::<f32>() as u32)),
            memory: Some(DeviceMemory {
                total,
                free_before_load,
                free_after_load,
                process_usage: None,
            }),
            layers,
            hidden_size: config.hidden_size.get(),
            routed_experts,
            placement,
            ..Model::default()
        };
        Ok(Self {
            transformer,
            generations: HashMap::new(),
            counters: Counters::default(),
            description,
            caches: Vec::new(),
            table: None,
            outputs: VecDeque::new(),
        })
    }

    fn run(&mut self, batch: &Batch, hooks: &mut Hooks<'_>) -> Result<StepOutput> {
        let (table, page_size) = self.table.as_mut().context("the pools are not allocated")?;
        let mut output = StepOutput::default();
        table.apply(batch);
        table.audit(batch, &mut output.findings);
        let paged = PagedBatch::new(table.arrays(batch), *page_size)?;

        let (mut tokens, mut sampled) = (Vec::new(), Vec::new());
        for entry in batch.entries() {
            if entry.work == Work::DecodePending {
                tokens.push(self.generation(entry.request)?.newest);
                self.counters.overlapped_decodes += 1;
            } else {
                tokens.extend(batch.input(entry));
            }
            sampled.extend(entry.samples().then_some(tokens.len() as u32 - 1));
            self.counters.chunks += u64::from(entry.next.is_some());
        }
        self.counters.padding_tokens += (paged.positions.len() - tokens.len()) as u64;

        let started = Instant::now();
        let mut logits = self.forward(tokens, &sampled, &paged, hooks)?.into_iter();
        for entry in batch.entries() {
            let Some(logits) = entry.samples().then(|| logits.next()).flatten() else {
                output.push(&[]);
                continue;
            };
            let generation = self.generation(entry.request)?;
            let (token, top_logit) = generation.sampler.sample(&logits, entry.end())?;
            // The runtime may have discarded a step that sampled this position before.
            generation.top_logits.truncate(entry.end().as_usize() - generation.prompt_len);
            generation.top_logits.push(top_logit);
            generation.newest = token;
            output.push(&[token]);
        }
        self.counters.model_time += started.elapsed();
        Ok(output)
    }

    /// Pads `tokens` to the batch's size, and runs the model.
    fn forward(
        &self,
        mut tokens: Vec<Token>,
        sampled: &[u32],
        paged: &PagedBatch,
        hooks: &mut Hooks<'_>,
    ) -> Result<Vec<Vec<f32>>> {
        let (real_tokens, positions) = (tokens.len(), &paged.positions);
        tokens.resize(positions.len(), 0);
        let attention = &Attention::plan(paged)?;
        let input = Input { tokens: &tokens, positions, real_tokens, sampled, attention };
        // From outside the pool, each parallel operation would wait for a thread to wake.
        let (transformer, caches) = (&self.transformer, &self.caches);
        with_threadpool(|| transformer.forward(&input, caches, hooks))
    }

    fn generation(&mut self, request: RequestId) -> Result<&mut Generation> {
        self.generations.get_mut(&request).with_context(|| format!("request {request} is unknown"))
    }
}

impl ModelWorker for Worker {
    fn model(&self) -> Model {
        self.description.clone()
    }

    fn allocate(&mut self, dimensions: &Dimensions) -> Result<(), WorkerError> {
        let (config, slots) = (&self.transformer.config, dimensions.slots(PoolId::Full) as usize);
        let caches =
            iter::repeat_with(|| KvCache::new(config, slots)).take(self.description.layers);
        self.caches = caches.collect::<Result<_>>()?;
        self.table = Some((PageTable::full(dimensions), dimensions.layout.page.get()));
        Ok(())
    }

    /// A CPU has no graph to record, so this only runs the pass that a GPU would record.
    fn capture_graph(&mut self, requests: u32, mut hooks: Hooks<'_>) -> Result<(), WorkerError> {
        let (table, page_size) = self.table.as_ref().context("the pools are not allocated")?;
        let paged = PagedBatch::new(table.arrays(&Batch::padding(requests)), *page_size)?;
        self.forward(Vec::new(), &[], &paged, &mut hooks)?;
        Ok(())
    }

    fn launch(&mut self, batch: &Batch, mut hooks: Hooks<'_>) -> Result<(), WorkerError> {
        let output = self.run(batch, &mut hooks)?;
        self.outputs.push_back(output);
        Ok(())
    }

    fn wait(&mut self, output: &mut StepOutput) -> Result<(), WorkerError> {
        *output = self.outputs.pop_front().context("no step was launched")?;
        Ok(())
    }

    fn move_experts(&mut self, layer: usize, transfers: &Transfers) -> Result<(), WorkerError> {
        let started = Instant::now();
        self.counters.slots_written += self.transformer.move_experts(layer, transfers)? as u64;
        self.counters.model_time += started.elapsed();
        Ok(())
    }
}

/// The host's memory and how much of it is available, in bytes.
fn host_memory() -> (u64, u64) {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    (system.total_memory(), system.available_memory())
}
