use std::{
    env,
    process::Command,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use batchloom_invariants::{
    PoolKind, StepFigures,
    watchdog::{Alarm, Heartbeat, Severity, Watchdog, WatchdogConfig},
};

use crate::engine::Engine;

/// A watchdog on a clock that the test moves.
struct Watched {
    watchdog: Watchdog,
    seconds: Arc<AtomicU64>,
}

impl Watched {
    fn new(hard_timeout_s: f64, soft_timeout_s: f64) -> (Self, Heartbeat) {
        let config = WatchdogConfig { hard_timeout_s, soft_timeout_s, dump_timeout_s: 0.05 };
        let (watchdog, heartbeat) = Watchdog::new(config).unwrap();
        let seconds = Arc::new(AtomicU64::new(0));
        let clock = Arc::clone(&seconds);
        let watchdog = watchdog.with_clock(move || Duration::from_secs(clock.load(Relaxed)));
        (Self { watchdog: watchdog.with_dump(|_| {}).with_action(|_| {}), seconds }, heartbeat)
    }

    /// Polls now and after each of `seconds`, in each of which the scheduler does `work`.
    fn pass(&mut self, seconds: u64, mut work: impl FnMut()) -> Vec<Alarm> {
        let mut alarms = Vec::from_iter(self.watchdog.poll());
        for _ in 0..seconds {
            work();
            self.seconds.fetch_add(1, Relaxed);
            alarms.extend(self.watchdog.poll());
        }
        alarms
    }
}

fn figures(step: u64) -> StepFigures {
    let pools = PoolKind::ALL.map(|pool| Engine::busy(pool).figures).into();
    StepFigures {
        step,
        running: 2,
        waiting: step as u32,
        batch_requests: 3,
        batch_tokens: 4,
        pools,
    }
}

#[test]
fn f27_idling_and_a_declared_compile_are_silent_and_spinning_raises_one_alarm() {
    let (mut watched, mut heartbeat) = Watched::new(10.0, 0.0);
    heartbeat.idle();
    assert_eq!(watched.pass(60, || {}), []);
    heartbeat.working();
    let compiling = heartbeat.pause();
    assert_eq!(watched.pass(30, || {}), []);
    drop(compiling);
    (1..=20).for_each(|step| heartbeat.step(&figures(step)));

    let scheduler = Mutex::new(heartbeat);
    let mut locked = scheduler.lock().unwrap();
    let mut spin = || {
        locked.working();
        locked.set_batch([7, 8, 9]);
    };
    assert_eq!(watched.pass(10, &mut spin), []);
    let [alarm] = &watched.pass(1, &mut spin)[..] else { panic!("expected one alarm") };
    assert_eq!(alarm.dump.request_ids, [7, 8, 9]);
    assert_eq!(alarm.dump.recent, Vec::from_iter((6..=20).map(figures)));
    let report = alarm.to_string();
    let start = "hard watchdog timeout: no progress for 11.0s while working\nbatch of 3, request ids: 7, 8, 9\n";
    assert!(report.starts_with(start) && report.contains("uncached 4"), "{report}");
    assert_eq!(watched.pass(100, spin), []);
}

#[test]
fn blind_spot_16_timing_restarts_on_becoming_active() {
    let (mut watched, mut heartbeat) = Watched::new(10.0, 0.0);
    heartbeat.working();
    assert_eq!(watched.pass(9, || {}), []);
    // No poll sees the idle time, or the pause.
    heartbeat.idle();
    watched.seconds.fetch_add(600, Relaxed);
    heartbeat.working();
    assert_eq!(watched.pass(9, || {}), []);
    let pause = heartbeat.pauser().pause();
    watched.seconds.fetch_add(600, Relaxed);
    drop(pause);
    assert_eq!(watched.pass(10, || {}), []);
    assert_eq!(watched.pass(1, || {}).len(), 1);
}

#[test]
fn blind_spot_17_the_action_follows_a_dump_that_panics_or_hangs() {
    let logger = Arc::new(Mutex::new(()));
    let _held_by_the_scheduler = logger.lock().unwrap();
    for hangs in [false, true] {
        let (mut watched, _heartbeat) = Watched::new(10.0, 0.0);
        let (logger, (acted, actions)) = (Arc::clone(&logger), mpsc::channel());
        let (dumped, dumps) = mpsc::channel();
        watched.watchdog = watched
            .watchdog
            .with_dump(move |_| {
                dumped.send(()).unwrap();
                if hangs { drop(logger.lock()) } else { panic!("the dump fails") }
            })
            .with_action(move |alarm| acted.send(alarm.severity).unwrap());
        watched.pass(11, || {});
        assert_eq!(Vec::from_iter(actions.try_iter()), [Severity::Hard]);
        assert_eq!(dumps.recv_timeout(Duration::from_secs(60)), Ok(()));
    }
}

#[test]
fn soft_alarms_repeat_beside_the_hard_one_while_initialising() {
    let (mut watched, _heartbeat) = Watched::new(10.0, 3.0);
    let alarms = watched.pass(13, || {});
    let raised = alarms.iter().map(|alarm| (alarm.stalled_for.as_secs(), alarm.severity));
    let (soft, hard) = (Severity::Soft, Severity::Hard);
    assert_eq!(Vec::from_iter(raised), [(4, soft), (8, soft), (11, hard), (12, soft)]);
    assert!(alarms.iter().all(|alarm| alarm.dump.initialising && alarm.dump.recent.is_empty()));
}

#[test]
fn progress_nested_pauses_and_a_dropped_heartbeat_are_silent() {
    let (mut watched, mut heartbeat) = Watched::new(2.0, 1.0);
    assert_eq!(watched.pass(20, || heartbeat.feed()), []);
    let outer = heartbeat.pause();
    drop(heartbeat.pause());
    assert_eq!(watched.pass(20, || {}), []);
    drop((outer, heartbeat));
    assert_eq!(watched.pass(20, || {}), []);
}

#[test]
fn a_huge_batch_is_counted_and_its_first_ids_listed() {
    let (mut watched, mut heartbeat) = Watched::new(1.0, 0.0);
    let publishing = allocation_counter::measure(|| heartbeat.set_batch(0..5000));
    let dump = watched.pass(2, || {}).remove(0).dump;
    assert_eq!((dump.batch_requests, dump.request_ids), (5000, Vec::from_iter(0..1024)));
    assert_eq!(publishing.count_total, 0);
}

#[test]
fn a_dump_never_mixes_two_batches() {
    let (mut watched, mut heartbeat) = Watched::new(0.0, 0.5);
    let done = AtomicBool::new(false);
    heartbeat.set_batch([0; 16]);
    let alarms = thread::scope(|scope| {
        scope.spawn(|| {
            (1..).take_while(|_| !done.load(Relaxed)).for_each(|id| heartbeat.set_batch([id; 16]))
        });
        let alarms = watched.pass(200, || {});
        done.store(true, Relaxed);
        alarms
    });
    let batches = Vec::from_iter(
        alarms.iter().map(|alarm| &alarm.dump.request_ids).filter(|ids| !ids.is_empty()),
    );
    assert!(!batches.is_empty() && batches.iter().all(|ids| **ids == [ids[0]; 16]));
}

#[test]
fn a_real_thread_that_stalls_is_reported_once() {
    let config = WatchdogConfig { hard_timeout_s: 0.03, ..WatchdogConfig::default() };
    let (watchdog, mut heartbeat) = Watchdog::new(config).unwrap();
    let (acted, actions) = mpsc::channel();
    let (release, released) = mpsc::channel::<()>();
    heartbeat.working();
    heartbeat.set_batch([42]);
    let scheduler = thread::spawn(move || {
        released.recv().unwrap();
        heartbeat.idle();
    });
    let watchdog =
        watchdog.with_dump(|_| {}).with_action(move |alarm| acted.send(alarm.clone()).unwrap());
    let watching = watchdog.spawn().unwrap();
    assert_eq!(actions.recv_timeout(Duration::from_secs(60)).unwrap().dump.request_ids, [42]);
    thread::sleep(Duration::from_millis(150));
    release.send(()).unwrap();
    scheduler.join().unwrap();
    drop(watching);
    assert_eq!(actions.try_recv(), Err(mpsc::TryRecvError::Disconnected), "the thread has ended");
}

#[test]
fn by_default_a_hard_alarm_is_written_out_and_ends_the_process() {
    const CHILD: &str = "BATCHLOOM_TEST_STALL";
    if env::var_os(CHILD).is_some() {
        let config = WatchdogConfig { hard_timeout_s: 0.01, ..WatchdogConfig::default() };
        let (watchdog, _heartbeat) = Watchdog::new(config).unwrap();
        let _watching = watchdog.spawn().unwrap();
        return thread::sleep(Duration::from_secs(60));
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child
        .args(["by_default_a_hard_alarm", "--nocapture"])
        .env(CHILD, "1")
        .current_dir(env::temp_dir());
    let output = child.output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("hard watchdog timeout"));
}

#[test]
fn impossible_timeouts_are_refused() {
    for soft_timeout_s in [-1.0, f64::NAN, f64::INFINITY] {
        let error = Watchdog::new(WatchdogConfig { soft_timeout_s, ..WatchdogConfig::default() })
            .unwrap_err();
        assert_eq!(error.field, "soft_timeout_s");
    }
}
