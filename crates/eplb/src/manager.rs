//! Decides when to rebalance, and hands the engine the changes in chunks of layers.

use std::{
    collections::VecDeque,
    num::NonZeroUsize,
    sync::{Arc, OnceLock},
    time::Duration,
};

use tracing::info;

use crate::{
    Collective, Error, Gpu, Layout, LayoutDiff, Load, Placement, Recorder, StaticDispatch,
    Topology, Transfers, load::is_busy, replan,
};

/// A manager's settings. All ranks need the same ones, apart from `rank`.
#[derive(Debug, Clone, PartialEq)]
pub struct Config {
    /// Passes from the end of one rebalance to the start of the next.
    pub interval_passes: NonZeroUsize,
    /// How many of the latest passes a plan is based on, at most the interval; `None` for all.
    pub buffer_passes: Option<NonZeroUsize>,
    /// A rebalance is skipped when the utilisation is above this. At 1, none is.
    pub threshold: f64,
    /// Layers changed per pass; `None` for all at once.
    pub chunk_layers: Option<NonZeroUsize>,
    /// Passes allowed for planning on another thread. With 0, the tick itself plans.
    pub planning_passes: usize,
    /// The budget of each rebalance, as in [`replan`]. It does not hold back recovery from a loss.
    pub max_moves: Option<usize>,
    /// Rows of the placement that have no experts. Updates leave them out.
    pub dense_layers: Vec<usize>,
    /// This process's rank.
    pub rank: Gpu,
    /// Whether rank 0 logs the layouts before and after, the target and the difference.
    pub log_layouts: bool,
}

impl Config {
    /// The defaults, with this interval and a buffer to match.
    pub fn every(interval_passes: NonZeroUsize) -> Self {
        Self {
            interval_passes,
            buffer_passes: Some(interval_passes),
            threshold: 1.0,
            chunk_layers: None,
            planning_passes: 0,
            max_moves: None,
            dense_layers: Vec::new(),
            rank: Gpu(0),
            log_layouts: false,
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::every(const { NonZeroUsize::new(1000).unwrap() })
    }
}

/// What a tick asks of the engine.
#[derive(Debug)]
#[must_use = "an update holds up all rebalancing until it is committed or abandoned"]
pub enum Action {
    /// Nothing.
    None,
    /// Run this job on another thread. If it has not been run when it is due, a tick runs it.
    Plan(PlanJob),
    /// Move these weights, then call [`Manager::commit`].
    Update(Update),
}

/// The transfers of some layers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Update {
    /// Layer ids in order, each with its transfers.
    pub layers: Vec<(usize, Transfers)>,
}

/// The outcome of a finished rebalance.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Report {
    /// The balancedness of the old placement on the recorded load; `None` if there was no load.
    pub before: Option<f64>,
    /// That of the new placement.
    pub after: Option<f64>,
    /// Copies of weights that GPUs received or reloaded.
    pub moves: usize,
    /// Experts outside their group's node, over the layers with load.
    pub spilled: usize,
    /// From the tick that began it to the last commit, on the caller's clock.
    pub elapsed: Duration,
}

/// The planning of one rebalance. It needs nothing from the manager, and can go to any thread.
#[derive(Debug, Clone)]
pub struct PlanJob(Arc<Job>);

#[derive(Debug)]
struct Job {
    load: Arc<Load>,
    topology: Topology,
    current: Placement,
    max_moves: Option<usize>,
    target: OnceLock<Target>,
}

#[derive(Debug)]
struct Target {
    placement: Placement,
    transfers: Vec<Transfers>,
    dispatch: Vec<StaticDispatch>,
    report: Report,
}

impl PlanJob {
    /// Plans, unless that has been done. The manager gets the result by itself.
    pub fn run(&self) {
        self.target();
    }

    fn target(&self) -> &Target {
        // Shapes and fit were checked on the way in, and a budget comes only with the freedom to stay.
        self.0.target.get_or_init(|| self.0.solve().expect("the manager checks a job's inputs"))
    }
}

impl Job {
    fn solve(&self) -> Result<Target, Error> {
        let placement = replan(&self.load, &self.topology, &self.current, self.max_moves)?;
        let layers = placement.layers();
        let transfers =
            self.current.layers().iter().zip(layers).map(|(old, new)| Transfers::new(old, new));
        let dispatch = (layers.iter().zip(self.load.rows()))
            .map(|(map, counts)| StaticDispatch::new(map, is_busy(counts).then_some(counts)));
        let report = Report {
            before: self.current.balancedness(&self.load)?,
            after: placement.balancedness(&self.load)?,
            moves: 0,
            spilled: self.load.busy_layers().map(|layer| layers[layer].spilled().len()).sum(),
            elapsed: Duration::ZERO,
        };
        let (transfers, dispatch) =
            (transfers.collect::<Result<_, _>>()?, dispatch.collect::<Result<_, _>>()?);
        Ok(Target { placement, transfers, dispatch, report })
    }
}

#[derive(Debug)]
struct Rebalance {
    job: PlanJob,
    began: Duration,
    moves: usize,
    /// The layers of each chunk that has not been committed.
    chunks: VecDeque<Vec<usize>>,
}

#[derive(Debug)]
enum State {
    /// A rebalance begins on the tick that brings this count to zero.
    Waiting {
        ticks_left: usize,
    },
    Planning {
        ticks_left: usize,
        rebalance: Rebalance,
    },
    /// The next tick hands out the first chunk.
    Applying(Rebalance),
    /// The engine has the first chunk. After a reset, it is also the last.
    Moving {
        rebalance: Rebalance,
        was_reset: bool,
    },
}

/// The rebalancing state machine of one rank. It has no thread, clock or transport of its own.
///
/// Ranks that make the same calls get the same actions on the same passes.
#[derive(Debug)]
pub struct Manager {
    config: Config,
    recorder: Recorder,
    /// Differs from the placement's own only until a loss or revival has been committed.
    topology: Topology,
    dispatch: Vec<StaticDispatch>,
    /// The last window that had any counts, for a loss that follows hard on a dump.
    last_load: Option<Arc<Load>>,
    state: State,
}

impl Manager {
    /// Starts from `placement`, whose weights the engine has loaded.
    pub fn new(config: Config, placement: &Placement) -> Result<Self, Error> {
        let interval = config.interval_passes.get();
        if let Some(buffer) = config.buffer_passes.filter(|buffer| buffer.get() > interval) {
            return Err(Error::IntervalTooShort { interval, buffer: buffer.get() });
        }
        if !(0.0..=1.0).contains(&config.threshold) {
            return Err(Error::BadThreshold(config.threshold));
        }
        Error::check_index("GPU", config.rank.index(), placement.topology().gpus())?;
        for &layer in &config.dense_layers {
            Error::check_index("layer", layer, placement.layers().len())?;
        }
        let dispatch = placement.layers().iter().map(|map| StaticDispatch::new(map, None));
        let manager = Self {
            recorder: Recorder::new(placement, config.buffer_passes)?
                .with_utilisation(config.threshold < 1.0),
            topology: placement.topology().clone(),
            dispatch: dispatch.collect::<Result<_, _>>()?,
            last_load: None,
            state: State::Waiting { ticks_left: interval.saturating_add(1) },
            config,
        };
        info!("[EPLBManager] system started, will rebalance per {interval} iterations.");
        Ok(manager)
    }

    /// The placement in force.
    #[inline]
    pub fn placement(&self) -> &Placement {
        self.recorder.placement()
    }

    /// The static dispatch tables in force, by layer.
    #[inline]
    pub fn dispatch(&self) -> &[StaticDispatch] {
        &self.dispatch
    }

    /// As [`Recorder::counts_mut`].
    #[inline]
    pub fn counts_mut(&mut self) -> &mut [u32] {
        self.recorder.counts_mut()
    }

    /// As [`Recorder::record`].
    pub fn record(&mut self, layer: usize, counts: &[u32]) -> Result<(), Error> {
        self.recorder.record(layer, counts)
    }

    /// Ends a forward pass. `ranks` is used only on the tick that begins a rebalance.
    ///
    /// If the sum across ranks fails, the pass still counts and the next tick tries again.
    pub fn tick(
        &mut self,
        now: Duration,
        ranks: &mut (impl Collective + ?Sized),
    ) -> Result<Action, Error> {
        self.recorder.end_pass();
        match &mut self.state {
            State::Waiting { ticks_left } | State::Planning { ticks_left, .. }
                if *ticks_left > 1 =>
            {
                *ticks_left -= 1;
                Ok(Action::None)
            }
            State::Waiting { .. } => {
                let Some(rebalance) =
                    self.begin(now, ranks, self.topology.clone(), self.config.chunk_layers)?
                else {
                    return Ok(Action::None);
                };
                if self.config.planning_passes == 0 {
                    return Ok(self.adopt(rebalance).map_or(Action::None, Action::Update));
                }
                let job = rebalance.job.clone();
                self.state = State::Planning { ticks_left: self.config.planning_passes, rebalance };
                Ok(Action::Plan(job))
            }
            State::Moving { .. } => Ok(Action::None),
            State::Planning { .. } | State::Applying(_) => Ok(match self.rest() {
                State::Planning { rebalance, .. } => {
                    self.adopt(rebalance).map_or(Action::None, Action::Update)
                }
                State::Applying(rebalance) => Action::Update(self.hand_out(rebalance)),
                State::Waiting { .. } | State::Moving { .. } => Action::None,
            }),
        }
    }

    /// Rebalances every layer at once, in place of any rebalance under way.
    ///
    /// Returns `None` if the utilisation is above the threshold.
    pub fn rebalance_now(
        &mut self,
        now: Duration,
        ranks: &mut (impl Collective + ?Sized),
    ) -> Result<Option<Update>, Error> {
        self.force(now, ranks, self.topology.clone())
    }

    /// Names the GPUs that are dead from now on, and rebalances every layer at once around them.
    ///
    /// If that set changed, neither the threshold nor the move budget applies.
    pub fn set_dead(
        &mut self,
        dead: impl IntoIterator<Item = Gpu>,
        now: Duration,
        ranks: &mut (impl Collective + ?Sized),
    ) -> Result<Option<Update>, Error> {
        let topology = self.topology.clone().with_dead(dead)?;
        topology.check_fit(self.placement().experts())?;
        self.force(now, ranks, topology)
    }

    /// Switches to the last update's maps, once its weights have moved. Call it between passes.
    ///
    /// Returns a report if that ends the rebalance. For a true time, synchronise the device first.
    pub fn commit(&mut self, now: Duration) -> Result<Option<Report>, Error> {
        let (mut rebalance, was_reset) = match self.rest() {
            State::Moving { rebalance, was_reset } => (rebalance, was_reset),
            state => {
                self.state = state;
                return Err(Error::NoUpdate);
            }
        };
        let target = rebalance.job.target();
        let mut layers = self.placement().layers().to_vec();
        let chunk = rebalance.chunks.pop_front().unwrap_or_default();
        for &layer in &chunk {
            rebalance.moves += target.placement.layers()[layer].moves_from(&layers[layer]);
        }
        // Dense rows have no weights to move, but they too must leave dead GPUs.
        for &layer in chunk.iter().chain(&self.config.dense_layers) {
            layers[layer] = target.placement.layers()[layer].clone();
            self.dispatch[layer] = target.dispatch[layer].clone();
        }
        self.recorder.set_placement(&Placement::from_layers(layers))?;
        self.rest();
        if was_reset {
            self.reset();
            return Ok(None);
        }
        if !rebalance.chunks.is_empty() {
            self.state = State::Applying(rebalance);
            return Ok(None);
        }
        let elapsed = now.saturating_sub(rebalance.began);
        self.log_layout("after", Layout(self.placement()));
        if self.config.chunk_layers.is_none() && self.config.planning_passes == 0 {
            info!("[EPLBManager] rebalance end time={:.3}s", elapsed.as_secs_f64());
        } else {
            info!("[EPLBManager] rebalance end");
        }
        Ok(Some(Report { moves: rebalance.moves, elapsed, ..target.report }))
    }

    /// Drops the rebalance under way, with any update whose weights were not written.
    ///
    /// If GPUs are dead that the placement still uses, the next tick tries again.
    pub fn abandon(&mut self) {
        self.rest();
    }

    /// Starts the count again, as after construction, and drops chunks not yet handed out.
    ///
    /// Counts and committed chunks stay, and an update that the engine has can still be committed.
    pub fn reset(&mut self) {
        if let State::Moving { was_reset, .. } = &mut self.state {
            *was_reset = true;
        } else if !self.is_recovering() {
            self.state =
                State::Waiting { ticks_left: self.config.interval_passes.get().saturating_add(1) };
        }
    }

    fn is_recovering(&self) -> bool {
        self.topology != *self.placement().topology()
    }

    /// Goes back to waiting, and returns the state that was left.
    fn rest(&mut self) -> State {
        let ticks_left = if self.is_recovering() { 1 } else { self.config.interval_passes.get() };
        std::mem::replace(&mut self.state, State::Waiting { ticks_left })
    }

    fn force(
        &mut self,
        now: Duration,
        ranks: &mut (impl Collective + ?Sized),
        topology: Topology,
    ) -> Result<Option<Update>, Error> {
        if matches!(self.state, State::Moving { .. }) {
            return Err(Error::UpdateOutstanding);
        }
        Ok(self.begin(now, ranks, topology, None)?.and_then(|rebalance| self.adopt(rebalance)))
    }

    /// Dumps the recorder and sets up a rebalance, unless the threshold says that none is needed.
    fn begin(
        &mut self,
        now: Duration,
        ranks: &mut (impl Collective + ?Sized),
        topology: Topology,
        chunk_layers: Option<NonZeroUsize>,
    ) -> Result<Option<Rebalance>, Error> {
        let window = self.recorder.dump(ranks)?;
        info!("[EPLBManager] rebalance start");
        self.topology = topology;
        self.rest();
        let recovering = self.is_recovering();
        let mut load = Arc::new(window.load.without(&self.config.dense_layers));
        if load.busy_layers().next().is_some() {
            self.last_load = Some(Arc::clone(&load));
        } else if recovering {
            load = self.last_load.clone().unwrap_or(load);
        }
        let threshold = self.config.threshold;
        if let Some(utilisation) =
            window.utilisation.filter(|&value| value > threshold && !recovering)
        {
            info!(
                "[EPLBManager] Skipped ep rebalancing: current GPU utilization {utilisation:.2} > \
                 minimum rebalance threshold {threshold:.2}"
            );
            return Ok(None);
        }
        let layers: Vec<_> =
            (0..load.layers()).filter(|layer| !self.config.dense_layers.contains(layer)).collect();
        let size = chunk_layers.filter(|_| !recovering).map_or(usize::MAX, NonZeroUsize::get);
        let job = Job {
            load,
            topology: self.topology.clone(),
            current: self.placement().clone(),
            max_moves: self.config.max_moves.filter(|_| !recovering),
            target: OnceLock::new(),
        };
        let chunks = layers.chunks(size).map(<[usize]>::to_vec).collect();
        Ok(Some(Rebalance { job: PlanJob(Arc::new(job)), began: now, moves: 0, chunks }))
    }

    /// Takes the plan, waiting for it if need be. A lone chunk is handed out at once.
    fn adopt(&mut self, rebalance: Rebalance) -> Option<Update> {
        let target = &rebalance.job.target().placement;
        self.log_layout("before", Layout(self.placement()));
        self.log_layout("target", Layout(target));
        self.log_layout("diff", LayoutDiff(self.placement(), target));
        if rebalance.chunks.len() > 1 {
            self.state = State::Applying(rebalance);
            return None;
        }
        Some(self.hand_out(rebalance))
    }

    fn hand_out(&mut self, rebalance: Rebalance) -> Update {
        let transfers = &rebalance.job.target().transfers;
        let chunk = rebalance.chunks.front().into_iter().flatten();
        let update =
            Update { layers: chunk.map(|&layer| (layer, transfers[layer].clone())).collect() };
        self.state = State::Moving { rebalance, was_reset: false };
        update
    }

    fn log_layout(&self, name: &str, layout: impl std::fmt::Display) {
        if self.config.log_layouts && self.config.rank == Gpu(0) {
            info!("[EPLBManager] rebalance layout {name}:\n{layout}");
        }
    }
}
