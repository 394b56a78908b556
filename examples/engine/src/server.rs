//! Starts the runtime over a checkpoint, and passes requests and replies.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use batchloom_runtime::{
    Bootstrap, Completion, Engine, Progress, Prompt, Request, RequestId, Runtime, Settings,
    batch_policy::{self, Field},
    eplb::{Report, Topology},
    invariants::watchdog::Pauser,
    prefix_cache::Token,
};

use crate::{
    Counters, Files, Sampler,
    config::{Config, Routing},
    weights,
    worker::{Generation, Worker},
};

/// A supported model whose weights have not been read yet.
#[derive(Debug, Clone)]
pub struct Checkpoint {
    files: Files,
    config: Config,
}

impl Checkpoint {
    /// Reads `config.json`, and refuses a model that this engine cannot run.
    pub fn open(files: &Files) -> Result<Self> {
        Ok(Self { config: Config::load(files)?, files: files.clone() })
    }

    /// Whether its layers are mixtures of experts.
    pub fn has_experts(&self) -> bool {
        self.config.routing().is_some()
    }

    /// The tokens that end a reply.
    pub fn end_tokens(&self) -> Vec<Token> {
        self.config.end_tokens()
    }

    /// Downloads the weights if need be, loads them, and starts the runtime.
    ///
    /// Any experts are spread over `gpus` pretend GPUs, each with a spare slot for a replica.
    pub fn start(&self, settings: &Settings, gpus: usize) -> Result<Server> {
        let mut topology = None;
        if let Some(Routing { experts, .. }) = self.config.routing() {
            ensure!((1..=experts).contains(&gpus), "{experts} experts cannot fill {gpus} GPUs");
            topology = Some(Topology::new((experts.div_ceil(gpus) + 1) * gpus, gpus, 1)?);
        }
        let mut unfinished = Bootstrap::new(settings).start_deferred(|_, watchdog| {
            let download = watchdog.pause();
            let paths = weights::fetch(&self.files)?;
            drop(download);
            Ok(Worker::load(self.files.name(), self.config.clone(), &paths, topology.as_ref())?)
        })?;
        // A graph would freeze the rotary tables, so capture is deferred until they exist.
        let context_len = unfinished.dimensions().context_len;
        unfinished.worker_mut().transformer.set_context_len(context_len.0)?;
        Ok(Server { engine: unfinished.finish()?, engine_time: Duration::ZERO })
    }
}

/// Settings that suit a CPU. The checks and the watchdog are on, as they are by default.
pub fn cpu_settings() -> Settings {
    Settings {
        page_size: 16,
        capacity: Some(64 << 10),
        chunk: 512,
        // Without a graph to replay, padding a batch to a bucket only adds work.
        graphs: batch_policy::Settings::new().with(Field::DisableCudaGraph, true),
        ..Settings::default()
    }
}

/// A request's result.
#[derive(Debug)]
pub struct Reply {
    /// Its tokens, and the routed experts and hidden states that it asked for.
    pub completion: Completion,
    /// The highest logit at each output position.
    pub top_logits: Vec<f32>,
}

/// A model that serves.
#[derive(Debug)]
pub struct Server {
    engine: Engine<Worker>,
    engine_time: Duration,
}

impl Server {
    /// Queues a request, or says why it cannot run.
    pub fn submit(&mut self, request: Request, sampler: Sampler) -> Result<()> {
        let (Prompt::Tokens(prompt), None) = (&request.prompt, request.session) else {
            bail!("this engine takes neither lazy prompts nor sessions");
        };
        let vocabulary = self.engine.worker().transformer.config.vocab_size.get();
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= vocabulary) {
            bail!("token {token} is outside the vocabulary of {vocabulary}");
        }
        let (id, generation) = (request.id, Generation::new(sampler, prompt.len()));
        // The runtime frees an id when the request ends, which is before its reply is taken.
        ensure!(!self.engine.worker().generations.contains_key(&id), "request {id} is in use");
        self.timed(|engine| engine.submit(request))?;
        self.engine.worker_mut().generations.insert(id, generation);
        Ok(())
    }

    /// Runs a step. Returns `false` once there is nothing left to do.
    pub fn step(&mut self) -> Result<bool> {
        Ok(self.timed(Engine::step)? != Progress::Idle)
    }

    fn timed<T>(&mut self, call: impl FnOnce(&mut Engine<Worker>) -> T) -> T {
        let started = Instant::now();
        let result = call(&mut self.engine);
        self.engine_time += started.elapsed();
        result
    }

    /// Time in scheduling, checks, page tables, kernel arrays and planning rebalances.
    pub fn control_plane_time(&self) -> Duration {
        self.engine_time.saturating_sub(self.counters().model_time)
    }

    /// The new tokens of the requests that stream.
    pub fn take_tokens(&mut self) -> impl Iterator<Item = (RequestId, Token)> {
        self.engine.runtime_mut().take_tokens()
    }

    /// The next request to have ended.
    pub fn take_reply(&mut self) -> Option<Reply> {
        let completion = self.engine.runtime_mut().take_completion()?;
        let generation = self.engine.worker_mut().generations.remove(&completion.id);
        let mut top_logits = generation.unwrap_or_default().top_logits;
        top_logits.truncate(completion.output.len());
        Some(Reply { completion, top_logits })
    }

    /// The outcome of the latest rebalance, once.
    pub fn take_rebalance(&mut self) -> Option<Report> {
        self.engine.take_rebalance()
    }

    /// The scheduler, for its figures.
    pub fn runtime(&self) -> &Runtime {
        self.engine.runtime()
    }

    /// What the worker has done.
    pub fn counters(&self) -> Counters {
        self.engine.worker().counters
    }

    /// Declares slow work between steps to the watchdog.
    pub fn pauser(&self) -> Pauser {
        self.engine.pauser()
    }
}
