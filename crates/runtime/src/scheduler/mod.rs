//! The scheduler: a state machine without I/O, clocks or threads.

mod arrival;
mod build;
mod capture;
mod decode;
mod holdings;
mod job;
mod memory;
mod outlook;
mod prefill;
mod queue;
mod results;
mod retraction;
mod sessions;
mod stats;

use std::{
    collections::{HashMap, VecDeque},
    fmt, mem,
    time::Duration,
};

use batchloom_batch_policy::Policy;
use batchloom_capturer::{StepId, hidden::HiddenCapturer};
use batchloom_invariants::{
    Checked, Checker, PoolFigures, Snapshot, StatsObserver, StepFigures, Violation,
};
use batchloom_pool_alloc::{PoolId, TokenCount};
use batchloom_prefix_cache::{Event, KvManager, Namespace, Token};

pub(crate) use self::holdings::kind;
pub use self::{build::Parts, stats::Stats};
use self::{
    holdings::Books,
    job::{Job, JobId, Jobs, Seat},
    memory::Memory,
    outlook::NewTokenRatio,
    queue::Queue,
    sessions::Sessions,
};
use crate::{
    Batch, Completion, Dimensions, Entry, HiddenStates, Hooks, PinId, RequestId, RuntimeError,
    Settings, Work,
};

/// With many small nodes, the cache's check of its own shape costs twice the rest of an audit.
const AUDITS_PER_TREE_CHECK: u64 = 8;

/// Decides which requests run in each step, and which pages they use.
///
/// [`submit`](Self::submit) requests, [`plan`](Self::plan) a step, run it, and
/// [`commit`](Self::commit) its output. Equal calls give equal batches, so ranks need not exchange
/// them. Times count from any fixed moment, and decide only when sessions and pins expire.
pub struct Runtime {
    settings: Settings,
    dimensions: Dimensions,
    memory: Memory,
    policy: Option<Policy>,

    jobs: Jobs,
    by_id: HashMap<RequestId, JobId>,
    queue: Queue,
    /// In the order of admission.
    running: Vec<JobId>,
    /// Those whose prefill has yet to reach the cache.
    sharing: Vec<JobId>,
    /// The one request whose prompt is partly planned.
    chunked: Option<JobId>,
    /// Admission has stopped, and nothing has happened since that could let it go on.
    blocked: bool,
    admissions: u64,
    ratio: NewTokenRatio,
    sessions: Sessions,

    /// The parts of the step being planned.
    planned: Vec<Part>,
    in_flight: VecDeque<Flight>,
    spare_parts: Vec<Vec<Part>>,
    slots: Vec<u32>,
    hidden: Option<HiddenCapturer<f32>>,
    hidden_size: usize,
    tokens: Vec<(RequestId, Token)>,
    completions: VecDeque<Completion>,

    checker: Checker,
    observer: Option<Box<dyn StatsObserver + Send>>,
    figures: StepFigures,
    audited_idle: bool,
    violation: Option<Box<Violation>>,
    stats: Stats,
}

/// What [`Runtime::plan`] found to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub enum Plan {
    /// The batch holds a step, which now counts as in flight.
    Step,
    /// Nothing can start before a step is committed or a transfer ends.
    Wait,
    /// There are no requests, and nothing is in flight.
    Idle,
}

/// What the scheduler remembers of an [`Entry`] until its output comes.
#[derive(Debug, Clone, Copy)]
struct Part {
    job: JobId,
    request: RequestId,
    admission: u64,
    start: TokenCount,
    len: TokenCount,
    /// The most tokens that it can give.
    most: u32,
    is_prefill: bool,
}

impl Part {
    #[inline]
    fn new(job: JobId, seat: &Seat, entry: &Entry) -> Self {
        let Entry { request, start, len, .. } = *entry;
        let is_prefill = entry.work == Work::Prefill;
        let most = if is_prefill { entry.samples().into() } else { len.0.min(entry.outputs_left) };
        Self { job, request, admission: seat.admission, start, len, most, is_prefill }
    }
}

#[derive(Debug)]
struct Flight {
    parts: Vec<Part>,
    rows: Option<StepId>,
    /// Each part's hidden states, once they have been sliced.
    hidden: Option<Vec<HiddenStates>>,
}

/// Borrows all but the checker, which a method could not do.
macro_rules! books {
    ($runtime:ident) => {
        Books {
            dimensions: &$runtime.dimensions,
            memory: &$runtime.memory,
            jobs: &$runtime.jobs,
            running: &$runtime.running,
            sessions: &$runtime.sessions,
            checks_tree: true,
        }
    };
}

impl Runtime {
    /// Fills `batch` with the next step, if there is one: prefills if any can start, else decodes.
    ///
    /// With overlap, a second step can be planned before the first is committed.
    pub fn plan(&mut self, batch: &mut Batch, now: Duration) -> Result<Plan, RuntimeError> {
        self.check_alive()?;
        batch.clear();
        if self.in_flight.len() >= self.dimensions.steps_in_flight as usize {
            return Ok(Plan::Wait);
        }
        self.slice_hidden()?;
        self.expire(now);
        loop {
            let may_decode = self.plan_prefills(batch, now)?;
            let running = self.running.len();
            if may_decode && (batch.entries.is_empty() || self.settings.mixed) {
                self.plan_decodes(batch, now)?;
            }
            if !batch.is_empty() {
                return self.launch(batch).map(|()| Plan::Step);
            }
            if !self.in_flight.is_empty() {
                return Ok(Plan::Wait);
            }
            if self.by_id.is_empty() {
                return self.rest().map(|()| Plan::Idle);
            }
            // Unless some have just left, those that run are stuck in a prefill or a transfer.
            if running > 0 && running == self.running.len() && !self.relieve(now)? {
                return Ok(Plan::Wait);
            }
        }
    }

    fn launch(&mut self, batch: &mut Batch) -> Result<(), RuntimeError> {
        let requests = batch.entries.len() as u32;
        let is_uniform =
            batch.is_decode() && batch.token_count == requests * self.dimensions.decode_tokens;
        if let Some(policy) = self.policy.as_ref().filter(|_| is_uniform) {
            batch.bucket = policy.bucket(requests).ok().map(|bucket| bucket.size);
        }
        mem::swap(&mut batch.changes, &mut self.memory.changes);
        batch.step = self.memory.kv.launch();
        let rows = self.begin_rows();
        let parts = mem::replace(&mut self.planned, self.spare_parts.pop().unwrap_or_default());
        self.planned.clear();
        self.in_flight.push_back(Flight { parts, rows, hidden: None });
        self.stats.steps += 1;
        self.audited_idle = false;

        self.count(requests, batch.token_count);
        let checks_tree = self.settings.checks.audit_every.is_some()
            || self.checker.counters().audits.is_multiple_of(AUDITS_PER_TREE_CHECK)
            || !self.figures.pools.iter().all(PoolFigures::balanced);
        let checked = self.checker.step(&self.figures, &Books { checks_tree, ..books!(self) });
        if matches!(checked, Ok(Checked::Audited)) {
            let tables = [PoolId::Full, PoolId::Window].into_iter();
            for (pool, claims) in
                tables.filter(|&it| self.dimensions.pools[it] > 0).zip(&mut batch.claims)
            {
                claims.gather(kind(pool), &Books { checks_tree: false, ..books!(self) });
                batch.audited_tables += 1;
            }
        }
        self.heed(checked.map(drop))
    }

    /// Audits once in each idle spell.
    fn rest(&mut self) -> Result<(), RuntimeError> {
        if mem::replace(&mut self.audited_idle, true) {
            return Ok(());
        }
        self.count(0, 0);
        let checked = self.checker.idle(&self.figures, &books!(self));
        self.heed(checked)
    }

    #[inline]
    fn count(&mut self, batch_requests: u32, batch_tokens: u32) {
        let figures = &mut self.figures;
        (figures.step, figures.running) = (self.stats.steps, self.running.len() as u32);
        (figures.waiting, figures.batch_requests) = (self.queue.len(), batch_requests);
        figures.batch_tokens = batch_tokens;
        figures.pools.clear();
        books!(self).figures(|pool| figures.pools.push(pool));
        if let Some(observer) = &mut self.observer {
            observer.on_step(figures);
        }
    }

    /// Tells the observer of a failed check. A strict one stops the runtime for good.
    #[inline]
    fn heed(&mut self, checked: Result<(), Box<Violation>>) -> Result<(), RuntimeError> {
        let warning = self.checker.take_warning();
        if let Some(violation) = checked.as_ref().err().or(warning.as_ref())
            && let Some(observer) = &mut self.observer
        {
            observer.on_violation(violation);
        }
        self.violation = self.violation.take().or(checked.err());
        self.check_alive()
    }

    #[inline]
    fn check_alive(&self) -> Result<(), RuntimeError> {
        self.violation.as_ref().map_or(Ok(()), |violation| Err(violation.clone().into()))
    }

    /// Audits who holds each page, slot, row and lock now, whatever the interval.
    pub fn audit(&mut self) -> Result<(), RuntimeError> {
        let checked = self.checker.audit(&books!(self));
        self.heed(checked)
    }

    /// A copy of who holds what, which can be saved and audited elsewhere.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::take(&books!(self), self.stats.steps)
    }

    /// Where the model passes its choices and hidden states during the step just planned.
    pub fn hooks(&mut self) -> Hooks<'_> {
        Hooks { topk: self.memory.capturer.as_mut(), hidden: self.hidden.as_mut(), experts: None }
    }

    /// The next request to have ended. Completions pile up until they are taken.
    pub fn take_completion(&mut self) -> Option<Completion> {
        self.completions.pop_front()
    }

    /// The new tokens of the requests that [stream](crate::Request::stream), in order.
    pub fn take_tokens(&mut self) -> impl ExactSizeIterator<Item = (RequestId, Token)> {
        self.tokens.drain(..)
    }

    /// Pads decode batches to the buckets of `policy` from now on. Capture their graphs first.
    pub fn use_graphs(&mut self, policy: Policy) {
        self.policy = Some(policy);
    }

    /// The batch policy in use.
    pub fn policy(&self) -> Option<&Policy> {
        self.policy.as_ref()
    }

    /// Makes one namespace, or all, unmatchable, as after an update of the weights. Running requests
    /// go on, but nothing of theirs is kept for others. Sessions keep their history and lose their KV.
    pub fn invalidate(&mut self, namespace: Option<&Namespace>) {
        let is_stale = |other: &Namespace| namespace.is_none_or(|it| it.includes(other));
        self.sessions.release_where(is_stale, &mut self.memory);
        for &id in &self.running {
            let Job { seat, text, .. } = &mut self.jobs[id];
            seat.iter_mut().for_each(|seat| seat.resumable &= !is_stale(&text.namespace));
        }
        self.memory.kv.invalidate(namespace);
        self.blocked = false;
    }

    /// Empties the cache. It is refused while there are requests, unlike [`invalidate`](Self::invalidate).
    pub fn flush(&mut self) -> Result<(), RuntimeError> {
        if !self.is_idle() {
            return Err(RuntimeError::Busy);
        }
        self.invalidate(None);
        Ok(())
    }

    /// Ends a [pin](crate::Request::pin) before its time, and says whether there was one.
    pub fn unpin(&mut self, id: PinId) -> bool {
        self.blocked = false;
        self.memory.kv.unpin(id.0)
    }

    /// See [`KvManager::start_events`].
    pub fn start_events(&mut self) -> bool {
        self.memory.kv.start_events()
    }

    /// The changes to the cached pages since the last call.
    pub fn take_events(&mut self) -> Vec<Event> {
        self.memory.kv.take_events()
    }

    /// Whether there are no requests, and nothing is in flight.
    pub fn is_idle(&self) -> bool {
        self.by_id.is_empty() && self.in_flight.is_empty()
    }

    /// Steps planned and not yet committed.
    pub fn steps_in_flight(&self) -> u32 {
        self.in_flight.len() as u32
    }

    /// The sizes that a worker must allocate.
    pub fn dimensions(&self) -> &Dimensions {
        &self.dimensions
    }

    /// The pools and the cache, for instance to [probe](KvManager::probe).
    pub fn kv(&self) -> &KvManager {
        &self.memory.kv
    }

    /// The queue's and the pools' figures when the last step was planned, or the runtime fell idle.
    pub fn figures(&self) -> &StepFigures {
        &self.figures
    }

    /// What it has done so far.
    pub fn stats(&self) -> Stats {
        let (checks, swapped_pages) = (self.checker.counters(), self.memory.swapped_pages);
        Stats {
            swapped_pages,
            audits: checks.audits,
            violations: checks.violations(),
            ..self.stats
        }
    }

    /// Lets a test of the checks corrupt the pools, the cache and the running sequences.
    #[cfg(feature = "faults")]
    #[doc(hidden)]
    pub fn corrupt(&mut self) -> (&mut KvManager, Vec<&mut batchloom_prefix_cache::Sequence>) {
        let seats = self.jobs.iter_mut().filter_map(|job| job.seat.as_mut());
        (&mut self.memory.kv, seats.map(|seat| &mut seat.sequence).collect())
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").field("figures", &self.figures).finish_non_exhaustive()
    }
}
