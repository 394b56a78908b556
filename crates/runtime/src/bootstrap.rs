//! Builds an engine in the one order that is safe: weights, pools, scheduler, and graphs last.

use std::{fmt, num::NonZeroU32, time::Instant};

use batchloom_batch_policy::{Alignment, Field, Ladder, Policy, PolicyError, Stage, Value};
use batchloom_eplb::{Collective, Config, Gpu, Manager, SingleRank};
use batchloom_invariants::watchdog::{Pauser, Watchdog};

use crate::{
    Batch, BootstrapError, Dimensions, Engine, Model, ModelWorker, Parts, Runtime, Settings,
    SettingsError, StepOutput, WorkerError, WorkerOptions, dimensions::require,
};

/// Starts an [`Engine`]. The watchdog runs from the first call of the worker's code.
#[must_use]
pub struct Bootstrap<'a> {
    settings: &'a Settings,
    parts: Parts,
    ranks: Box<dyn Collective + Send>,
    watchdog: Box<dyn FnOnce(Watchdog) -> Watchdog + 'a>,
}

impl<'a> Bootstrap<'a> {
    /// The default parts, one rank, and a watchdog whose hard alarm ends the process.
    pub fn new(settings: &'a Settings) -> Self {
        Self {
            settings,
            parts: Parts::default(),
            ranks: Box::new(SingleRank),
            watchdog: Box::new(|it| it),
        }
    }

    /// Runs on the engine's own allocator, prefix cache or observer.
    pub fn parts(self, parts: Parts) -> Self {
        Self { parts, ..self }
    }

    /// Sums the experts' load over these ranks before each rebalance.
    pub fn ranks(self, ranks: impl Collective + Send + 'static) -> Self {
        Self { ranks: Box::new(ranks), ..self }
    }

    /// Changes the watchdog's action, dump or clock.
    pub fn watchdog(self, change: impl FnOnce(Watchdog) -> Watchdog + 'a) -> Self {
        Self { watchdog: Box::new(change), ..self }
    }

    /// Loads the worker, sizes and allocates the pools, builds the scheduler and captures the graphs.
    ///
    /// `load` can pause the watchdog, say for a download.
    pub fn start<W: ModelWorker>(
        self,
        load: impl FnOnce(&WorkerOptions, &Pauser) -> Result<W, WorkerError>,
    ) -> Result<Engine<W>, BootstrapError> {
        self.start_deferred(load)?.finish()
    }

    /// [`start`](Self::start) without the graphs, for a model that has more to set up first.
    pub fn start_deferred<W: ModelWorker>(
        self,
        load: impl FnOnce(&WorkerOptions, &Pauser) -> Result<W, WorkerError>,
    ) -> Result<Unfinished<W>, BootstrapError> {
        let settings = self.settings;
        // Loading takes minutes, so what can be refused without the model is refused now.
        settings.check()?;
        let limit = settings.graphs.get(Field::MaxRunningRequests);
        require(limit.is_none(), "graphs.max_running_requests", "follows max_running: set that")?;
        let (watchdog, mut heartbeat) = Watchdog::new(settings.watchdog)?;
        let watching = (self.watchdog)(watchdog).spawn().map_err(BootstrapError::Thread)?;

        let mut worker =
            load(&settings.worker, &heartbeat.pauser()).map_err(BootstrapError::Worker)?;
        heartbeat.feed();
        let model = worker.model();
        let runtime = Runtime::with(settings, &model, self.parts)?;
        let experts = balancer(settings, &model)?;
        let graphs = Stage::new(runtime.dimensions().max_running).merge(&settings.graphs)?;
        worker.allocate(runtime.dimensions()).map_err(BootstrapError::Worker)?;
        heartbeat.feed();
        let engine = Engine {
            runtime,
            worker,
            experts,
            ranks: self.ranks,
            rebalance: None,
            heartbeat,
            _watching: watching,
            started: Instant::now(),
            batch: Batch::default(),
            output: StepOutput::default(),
            published: None,
        };
        let has_own_buckets =
            settings.graphs.get(Field::CudaGraphBs).is_some_and(|it| *it != Value::Null);
        Ok(Unfinished { engine, graphs, has_own_buckets })
    }
}

impl fmt::Debug for Bootstrap<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bootstrap").field("settings", self.settings).finish_non_exhaustive()
    }
}

fn balancer(settings: &Settings, model: &Model) -> Result<Option<Manager>, BootstrapError> {
    let Some(rebalancing) = settings.eplb else { return Ok(None) };
    let problem = "needs a model with a placement of experts".to_owned();
    let placement = model.placement.as_ref().ok_or(SettingsError { key: "eplb", problem })?;
    let is_dense = |layer: &usize| {
        model.routed_experts.as_ref().is_some_and(|it| !it.stored_layers().contains(layer))
    };
    let config = Config {
        buffer_passes: rebalancing.buffer_passes,
        threshold: rebalancing.threshold,
        chunk_layers: rebalancing.chunk_layers,
        planning_passes: rebalancing.planning_passes,
        max_moves: rebalancing.max_moves,
        dense_layers: (0..placement.layers().len()).filter(is_dense).collect(),
        rank: Gpu(settings.worker.rank),
        ..Config::every(rebalancing.interval_passes)
    };
    Ok(Some(Manager::new(config, placement)?))
}

/// An engine whose model may still change, so that it has no graphs and cannot serve.
///
/// A graph freezes buffers and code paths. One captured before the model has its samplers and
/// compiled routines would replay an incomplete step.
///
/// ```
/// # use batchloom_runtime::{*, sim::SimWorker};
/// # let settings = Settings { capacity: Some(4096), ..Settings::default() };
/// let unfinished = Bootstrap::new(&settings).start_deferred(|_, _| Ok(SimWorker::default()))?;
/// let mut engine = unfinished.finish()?;
/// engine.submit(Request::new(RequestId(1), vec![7], 1))?;
/// engine.step()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// It takes no request before that:
///
/// ```compile_fail,E0599
/// # use batchloom_runtime::{*, sim::SimWorker};
/// # let settings = Settings { capacity: Some(4096), ..Settings::default() };
/// let mut unfinished = Bootstrap::new(&settings).start_deferred(|_, _| Ok(SimWorker::default()))?;
/// unfinished.submit(Request::new(RequestId(1), vec![7], 1))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// and runs no step:
///
/// ```compile_fail,E0599
/// # use batchloom_runtime::{*, sim::SimWorker};
/// # let settings = Settings { capacity: Some(4096), ..Settings::default() };
/// let mut unfinished = Bootstrap::new(&settings).start_deferred(|_, _| Ok(SimWorker::default()))?;
/// unfinished.step()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use = "it serves only after `finish`"]
pub struct Unfinished<W> {
    engine: Engine<W>,
    /// Merged, and not yet validated.
    graphs: batchloom_batch_policy::Settings,
    has_own_buckets: bool,
}

impl<W: ModelWorker> Unfinished<W> {
    /// The worker, to set up its model.
    pub fn worker_mut(&mut self) -> &mut W {
        &mut self.engine.worker
    }

    /// The sizes that the worker has allocated.
    pub fn dimensions(&self) -> &Dimensions {
        self.engine.runtime.dimensions()
    }

    /// Declares slow set-up, such as a compilation, to the watchdog.
    pub fn pauser(&self) -> Pauser {
        self.engine.pauser()
    }

    /// The batch policy, validated against the model's buffers as they are now. It tells whether
    /// graphs are wanted, and which of them to compile.
    pub fn policy(&self) -> Result<Policy, PolicyError> {
        let model = self.engine.worker.model();
        let validate = |graphs: &batchloom_batch_policy::Settings| {
            graphs.validate(&model.name, model.buffer_requests)
        };
        let mut policy = validate(&self.graphs)?;
        let tokens_per_request =
            NonZeroU32::MIN.saturating_add(self.dimensions().decode_tokens - 1);
        if let Some(ladder) =
            policy.ladder().filter(|_| tokens_per_request.get() > 1 && !self.has_own_buckets)
        {
            policy = validate(
                &self.graphs.clone().with(Field::CudaGraphBs, &Ladder::speculative(ladder.top())?),
            )?;
        }
        policy.aligned(Alignment { tokens_per_request, ..model.alignment })
    }

    /// Validates the [policy](Self::policy), and captures each bucket if graphs are wanted.
    pub fn finish(self) -> Result<Engine<W>, BootstrapError> {
        let policy = self.policy()?;
        policy.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
        let mut engine = self.engine;
        for &size in policy.ladder().map_or(&[][..], Ladder::sizes).iter().rev() {
            engine
                .worker
                .capture_graph(size, engine.runtime.hooks())
                .map_err(BootstrapError::Worker)?;
            engine.heartbeat.feed();
        }
        if let Some(hidden) = engine.runtime.hooks().hidden {
            hidden.clear();
        }
        engine.runtime.use_graphs(policy);
        engine.heartbeat.idle();
        Ok(engine)
    }
}
