//! The step loop: drives a [`Runtime`] over a [`ModelWorker`], under a watchdog.

use std::{
    fmt, thread,
    time::{Duration, Instant},
};

use batchloom_eplb::{Action, Collective, Gpu, Manager, Report, Update};
use batchloom_invariants::watchdog::{Heartbeat, Pauser, Watching};

use crate::{
    Batch, Hooks, ModelWorker, Plan, Refusal, Request, RequestId, Runtime, RuntimeError, StepOutput,
};

/// A runtime that serves. [`Bootstrap`](crate::Bootstrap) builds one.
pub struct Engine<W> {
    pub(crate) runtime: Runtime,
    pub(crate) worker: W,
    pub(crate) experts: Option<Manager>,
    pub(crate) ranks: Box<dyn Collective + Send>,
    pub(crate) rebalance: Option<Report>,
    pub(crate) heartbeat: Heartbeat,
    pub(crate) _watching: Watching,
    pub(crate) started: Instant,
    pub(crate) batch: Batch,
    pub(crate) output: StepOutput,
    /// The size and the last request of the decode batch that the watchdog knows.
    pub(crate) published: Option<(usize, RequestId)>,
}

/// What [`Engine::step`] did.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    /// It launched a step, committed one, or both.
    Working,
    /// Nothing can run until a transfer ends.
    Waiting,
    /// There are no requests.
    Idle,
}

impl<W: ModelWorker> Engine<W> {
    /// [`Runtime::submit`], on the engine's clock.
    pub fn submit(&mut self, request: Request) -> Result<(), Refusal> {
        let now = self.now();
        self.runtime.submit(request, now)
    }

    /// [`Runtime::abort`], on the engine's clock.
    pub fn abort(&mut self, request: RequestId) -> Result<bool, RuntimeError> {
        let now = self.now();
        self.runtime.abort(request, now)
    }

    /// Launches the next step, and commits the oldest one unless another may overlap it. Take
    /// tokens and completions from the [runtime](Self::runtime_mut) afterwards.
    ///
    /// After [`Progress::Working`], the watchdog expects another call. After a
    /// failure of the worker, the engine cannot go on.
    pub fn step(&mut self) -> Result<Progress, RuntimeError> {
        let progress = self.advance();
        match progress {
            // How long a transfer may take is for the transport to say, by failing it.
            Ok(Progress::Working) if !self.runtime.is_idle() => {}
            _ => self.heartbeat.idle(),
        }
        progress
    }

    fn advance(&mut self) -> Result<Progress, RuntimeError> {
        self.heartbeat.working();
        let now = self.now();
        while let Some((request, end)) =
            self.worker.poll_transfer().map_err(RuntimeError::Worker)?
        {
            self.runtime.end_transfer(request, end, now)?;
            self.published = None;
        }
        match self.runtime.plan(&mut self.batch, now)? {
            Plan::Idle => return Ok(Progress::Idle),
            Plan::Wait if self.runtime.steps_in_flight() == 0 => return Ok(Progress::Waiting),
            Plan::Wait => {}
            Plan::Step => {
                self.launch(now)?;
                if self.runtime.steps_in_flight() < self.runtime.dimensions().steps_in_flight {
                    return Ok(Progress::Working);
                }
            }
        }
        self.output.clear();
        self.worker.wait(&mut self.output).map_err(RuntimeError::Worker)?;
        let now = self.now();
        self.runtime.commit(&self.output, now)?;
        self.heartbeat.step(self.runtime.figures());
        Ok(Progress::Working)
    }

    fn launch(&mut self, now: Duration) -> Result<(), RuntimeError> {
        let entries = self.batch.entries();
        let last = entries.last().filter(|_| self.batch.is_decode());
        let signature = last.map(|last| (entries.len(), last.request));
        if signature.is_none() || signature != self.published {
            self.heartbeat.set_batch(entries.iter().map(|entry| entry.request.0));
            self.published = signature;
        }
        let hooks = Hooks { experts: self.experts.as_mut(), ..self.runtime.hooks() };
        self.worker.launch(&self.batch, hooks).map_err(RuntimeError::Worker)?;

        let Some(experts) = self.experts.as_mut().filter(|_| !entries.is_empty()) else {
            return Ok(());
        };
        match experts.tick(now, &mut *self.ranks)? {
            Action::None => {}
            // If no thread can start, the tick at which the plan is due makes it.
            Action::Plan(job) => drop(thread::Builder::new().spawn(move || job.run())),
            Action::Update(update) => self.move_experts(&update, now)?,
        }
        Ok(())
    }

    fn move_experts(&mut self, update: &Update, now: Duration) -> Result<(), RuntimeError> {
        for (layer, transfers) in &update.layers {
            self.worker.move_experts(*layer, transfers).map_err(RuntimeError::Worker)?;
        }
        let experts = self.experts.as_mut().ok_or(RuntimeError::NoBalancer)?;
        self.rebalance = experts.commit(now)?.or(self.rebalance.take());
        Ok(())
    }

    /// Names the GPUs that are dead from now on, and moves every layer's experts around them.
    ///
    /// All live ranks call it between the same two steps, once their collective has left the dead out.
    pub fn set_dead(&mut self, dead: impl IntoIterator<Item = Gpu>) -> Result<(), RuntimeError> {
        let now = self.now();
        let experts = self.experts.as_mut().ok_or(RuntimeError::NoBalancer)?;
        let update = experts.set_dead(dead, now, &mut *self.ranks)?;
        update.map_or(Ok(()), |update| self.move_experts(&update, now))
    }

    /// The worker's time if it has a clock, and otherwise the time since bootstrap.
    #[inline]
    pub fn now(&self) -> Duration {
        self.worker.now().unwrap_or_else(|| self.started.elapsed())
    }
}

impl<W> Engine<W> {
    /// The scheduler, for its figures and its pools.
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// The scheduler, for completions, sessions and invalidation. Leave planning to [`step`](Self::step).
    pub fn runtime_mut(&mut self) -> &mut Runtime {
        &mut self.runtime
    }

    /// The worker.
    pub fn worker(&self) -> &W {
        &self.worker
    }

    /// The worker, between steps.
    pub fn worker_mut(&mut self) -> &mut W {
        &mut self.worker
    }

    /// The balancer of the experts, if [`Settings::eplb`](crate::Settings::eplb) is set.
    pub fn experts(&self) -> Option<&Manager> {
        self.experts.as_ref()
    }

    /// The outcome of the latest rebalance, once.
    pub fn take_rebalance(&mut self) -> Option<Report> {
        self.rebalance.take()
    }

    /// Declares slow work to the watchdog, such as an update of the weights.
    pub fn pauser(&self) -> Pauser {
        self.heartbeat.pauser()
    }
}

impl<W> fmt::Debug for Engine<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("runtime", &self.runtime).finish_non_exhaustive()
    }
}
