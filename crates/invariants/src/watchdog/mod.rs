//! Notices a scheduler that has work and makes no progress.
//!
//! ```
//! use batchloom_invariants::{StepFigures, watchdog::{Watchdog, WatchdogConfig}};
//!
//! let (watchdog, mut heartbeat) = Watchdog::new(WatchdogConfig::default())?;
//! let _watching = watchdog.spawn()?;
//! {
//!     let _slow = heartbeat.pause();
//!     // Load the weights.
//! }
//! heartbeat.working();
//! heartbeat.set_batch([7, 8]);
//! // Run the batch.
//! heartbeat.step(&StepFigures { step: 1, ..StepFigures::default() });
//! heartbeat.idle();
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod alarm;
mod board;
mod heartbeat;

use std::{
    fmt, io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

pub use alarm::{Alarm, Dump, Severity};
use heartbeat::Shared;
pub use heartbeat::{Heartbeat, Pause, Pauser};

/// A stall is noticed up to two polls late, which is a tenth of the timeout.
const POLLS_PER_TIMEOUT: u32 = 20;

/// The timeouts of a [`Watchdog`], in seconds. Both may be set; 0 turns one off.
#[derive(Debug, Clone, Copy, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
pub struct WatchdogConfig {
    /// See [`Severity::Hard`]. The default is 300.
    pub hard_timeout_s: f64,
    /// See [`Severity::Soft`]. Off by default.
    pub soft_timeout_s: f64,
    /// How long a dump may hold up the action. The default is 5.
    pub dump_timeout_s: f64,
}

impl Default for WatchdogConfig {
    fn default() -> Self {
        Self { hard_timeout_s: 300.0, soft_timeout_s: 0.0, dump_timeout_s: 5.0 }
    }
}

/// A timeout is negative, not a number, or too long to represent.
#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
#[error("the watchdog's {field} must be 0 or more seconds, and finite, but is {seconds}")]
pub struct BadTimeout {
    /// The field of [`WatchdogConfig`].
    pub field: &'static str,
    /// Its value.
    pub seconds: f64,
}

type Handler = Arc<dyn Fn(&Alarm) + Send + Sync>;

/// Watches a [`Heartbeat`], on its own thread after [`spawn`](Self::spawn), or whenever the caller
/// [polls](Self::poll).
pub struct Watchdog {
    shared: Arc<Shared>,
    hard: Option<Duration>,
    soft: Option<Duration>,
    dump_timeout: Duration,
    clock: Box<dyn Fn() -> Duration + Send>,
    dump: Handler,
    action: Handler,
    stall: Option<Stall>,
}

/// A stretch of time in which progress was expected, and none has been seen so far.
#[derive(Debug)]
struct Stall {
    progress: u64,
    since: Duration,
    /// How long the stall had lasted at its latest soft alarm.
    soft_raised_at: Duration,
    hard_raised: bool,
}

impl Watchdog {
    /// A watchdog on the system's monotonic clock, and the heartbeat that feeds it.
    pub fn new(config: WatchdogConfig) -> Result<(Self, Heartbeat), BadTimeout> {
        let duration = |field, seconds| {
            Duration::try_from_secs_f64(seconds).map_err(|_| BadTimeout { field, seconds })
        };
        let is_on = |timeout: &Duration| !timeout.is_zero();
        let shared = Arc::new(Shared::new());
        let start = Instant::now();
        let watchdog = Self {
            shared: Arc::clone(&shared),
            hard: Some(duration("hard_timeout_s", config.hard_timeout_s)?).filter(is_on),
            soft: Some(duration("soft_timeout_s", config.soft_timeout_s)?).filter(is_on),
            dump_timeout: duration("dump_timeout_s", config.dump_timeout_s)?,
            clock: Box::new(move || start.elapsed()),
            dump: Arc::new(log),
            action: Arc::new(abort_if_hard),
            stall: None,
        };
        Ok((watchdog, Heartbeat(shared)))
    }

    /// Takes the time from `clock`, counted from any fixed moment.
    #[must_use]
    pub fn with_clock(self, clock: impl Fn() -> Duration + Send + 'static) -> Self {
        Self { clock: Box::new(clock), ..self }
    }

    /// Replaces how an alarm is written out; by default it is logged as an error. If `dump` panics
    /// or hangs, the action still runs.
    #[must_use]
    pub fn with_dump(self, dump: impl Fn(&Alarm) + Send + Sync + 'static) -> Self {
        Self { dump: Arc::new(dump), ..self }
    }

    /// Replaces what follows the dump, for both severities. By default a hard alarm aborts the
    /// process, and nothing follows a soft one.
    #[must_use]
    pub fn with_action(self, action: impl Fn(&Alarm) + Send + Sync + 'static) -> Self {
        Self { action: Arc::new(action), ..self }
    }

    /// Looks once. If a timeout has run out, dumps, acts and returns the alarm.
    ///
    /// A stall is timed from the first poll that sees it, so poll several times in each timeout.
    pub fn poll(&mut self) -> Option<Alarm> {
        let now = (self.clock)();
        let Some(progress) = self.shared.progress() else {
            self.stall = None;
            return None;
        };
        self.stall.take_if(|stall| stall.progress != progress);
        let fresh =
            Stall { progress, since: now, soft_raised_at: Duration::ZERO, hard_raised: false };
        let stall = self.stall.get_or_insert(fresh);
        let stalled_for = now.saturating_sub(stall.since);
        let severity = if !stall.hard_raised && self.hard.is_some_and(|hard| stalled_for > hard) {
            stall.hard_raised = true;
            Severity::Hard
        } else if self
            .soft
            .is_some_and(|soft| stalled_for.saturating_sub(stall.soft_raised_at) > soft)
        {
            stall.soft_raised_at = stalled_for;
            Severity::Soft
        } else {
            return None;
        };

        let alarm = Alarm { severity, stalled_for, dump: self.shared.dump() };
        self.run_aside(&self.dump, &alarm);
        match severity {
            // The hard timeout must still be watched if a soft action never returns.
            Severity::Soft => self.run_aside(&self.action, &alarm),
            Severity::Hard => drop(catch_unwind(AssertUnwindSafe(|| (self.action)(&alarm)))),
        }
        Some(alarm)
    }

    /// Runs `handler` on a thread of its own, since even a logger may need a lock that the stuck
    /// scheduler holds.
    fn run_aside(&self, handler: &Handler, alarm: &Alarm) {
        let (handler, alarm) = (Arc::clone(handler), alarm.clone());
        let (running, ended) = mpsc::channel::<()>();
        let _detached = thread::Builder::new().name("watchdog-alarm".into()).spawn(move || {
            let _running = running;
            handler(&alarm);
        });
        // The sender is dropped when the handler returns or panics, or if no thread could start.
        let _ = ended.recv_timeout(self.dump_timeout);
    }

    /// Polls on a new thread until the returned value is dropped. With both timeouts off, no
    /// thread starts.
    pub fn spawn(mut self) -> io::Result<Watching> {
        let (stop, stopped) = mpsc::channel::<()>();
        let Some(shortest) = self.hard.into_iter().chain(self.soft).min() else {
            return Ok(Watching(None));
        };
        let interval =
            (shortest / POLLS_PER_TIMEOUT).clamp(Duration::from_millis(1), Duration::from_secs(1));
        let thread = thread::Builder::new().name("watchdog".into()).spawn(move || {
            loop {
                self.poll();
                let asleep = Instant::now();
                if stopped.recv_timeout(interval) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
                // If the whole process was suspended, the scheduler had no chance to run either.
                if let Some(stall) = &mut self.stall {
                    stall.since += asleep.elapsed().saturating_sub(2 * interval);
                }
            }
        })?;
        Ok(Watching(Some((stop, thread))))
    }
}

impl fmt::Debug for Watchdog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { hard, soft, stall, .. } = self;
        let mut fields = f.debug_struct("Watchdog");
        fields.field("hard", hard).field("soft", soft).field("stall", stall).finish_non_exhaustive()
    }
}

/// A running watchdog thread. Dropping this stops it.
#[derive(Debug)]
#[must_use = "the watchdog stops when this value is dropped"]
pub struct Watching(Option<(mpsc::Sender<()>, thread::JoinHandle<()>)>);

impl Drop for Watching {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            // An action may drop the engine, and this value with it, on the watchdog's own thread.
            if thread.thread().id() != thread::current().id() {
                let _ = thread.join();
            }
        }
    }
}

fn log(alarm: &Alarm) {
    // Without a subscriber, the process would die without a word.
    if tracing::enabled!(tracing::Level::ERROR) {
        tracing::error!("{alarm}");
    } else {
        eprintln!("{alarm}");
    }
}

/// `exit` would run exit handlers, which can wait for the very device that is stuck.
fn abort_if_hard(alarm: &Alarm) {
    if alarm.severity == Severity::Hard {
        std::process::abort();
    }
}
