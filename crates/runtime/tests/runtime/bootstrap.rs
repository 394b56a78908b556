//! Pool sizing, the order of start-up, and the watchdog on the step loop.

use std::{
    sync::mpsc::{self, Receiver},
    time::Duration,
};

use batchloom_runtime::{
    batch_policy::Field, invariants::watchdog::WatchdogConfig, pool_alloc::PoolId, sim::SimWorker,
    *,
};

use crate::rig::{pool, request};

const GIB: u64 = 1 << 30;
const GQA: Attention = Attention::Gqa { kv_heads: 8, key_dim: 128, value_dim: 128 };

/// The pools for a device of 80 GiB, of which the weights take 16 and the pools may have 44.
fn sized(shape: ModelShape, settings: Settings) -> Result<[u32; 3], SettingsError> {
    let (total, free_after_load) = (80 * GIB, 64 * GIB);
    let memory =
        DeviceMemory { total, free_before_load: total, free_after_load, process_usage: None };
    let model = Model { shape: Some(shape), memory: Some(memory), ..Model::default() };
    let pools =
        Dimensions::new(&Settings { static_memory_fraction: 0.75, ..settings }, &model)?.pools;
    Ok([PoolId::Full, PoolId::Window, PoolId::State].map(|pool| pools[pool]))
}

#[test]
fn pools_follow_from_the_shape_and_the_memory() {
    let (llama, plain) = (ModelShape::new(32, GQA, 2), Settings::default);
    // A page of 64 tokens takes 8 MiB.
    assert_eq!(sized(llama, plain()), Ok([44 * 128, 0, 0]));
    assert_eq!(sized(llama, Settings { capacity: Some(640), ..plain() }), Ok([10, 0, 0]));
    let worker = WorkerOptions { total_memory_fraction: Some(0.25), ..<_>::default() };
    assert_eq!(sized(llama, Settings { worker, ..plain() }), Ok([4 * 128, 0, 0]));
    // 61 layers of 576 elements of 2 bytes.
    let mla = ModelShape::new(61, Attention::Mla { latent_rank: 512, rope_dim: 64 }, 2);
    assert_eq!(sized(mla, plain()), Ok([(44 * GIB / 70_272 / 64) as u32, 0, 0]));

    let hybrid = ModelShape { full_layers: 16, window_layers: 32, ..llama };
    let windowed = Settings { window: Some(128), window_ratio: 0.5, ..plain() };
    assert_eq!(sized(hybrid, windowed.clone()), Ok([44 * 128, 22 * 128, 0]));
    assert_eq!(sized(ModelShape { full_layers: 0, ..hybrid }, windowed).unwrap()[1], 44 * 128);
    // States fill 0.9 / 1.9 of the budget, and each draft token takes one more for each request.
    let mamba = ModelShape { state_bytes: GIB, ..llama };
    assert_eq!(sized(mamba, plain()), Ok([24 * 128, 0, 20]));
    assert_eq!(
        sized(mamba, Settings { state_slots: Some(4), draft_tokens: 2, ..plain() }),
        Ok([32 * 128, 0, 4])
    );
}

#[test]
fn no_mode_takes_more_than_the_budget() {
    let hybrid = ModelShape { full_layers: 16, window_layers: 20, ..ModelShape::new(0, GQA, 2) };
    let unified = Settings { window: Some(128), unified: true, ..Settings::default() };
    // A slab is a page of 4 layers, or 1 MiB. A full page takes 4, and a window page 5.
    let slabs = 44 * 1024 - 3;
    assert_eq!(sized(hybrid, unified), Ok([slabs / 4, slabs / 5, 0]));
    // 10 states, and 20 checkpoints of half their size.
    let mamba = ModelShape { state_bytes: GIB, ..ModelShape::new(32, GQA, 2) };
    assert_eq!(
        sized(mamba, Settings { int8_checkpoints: true, ..Settings::default() }),
        Ok([24 * 128, 0, 10])
    );
    let tiny = ModelShape::new(1, Attention::Mla { latent_rank: 1, rope_dim: 0 }, 1);
    assert_eq!(sized(tiny, Settings::default()), Ok([1 << 24, 0, 0]));
}

#[test]
fn waiting_for_a_transfer_is_no_stall() {
    let (report, alarms) = mpsc::channel();
    let (tick, ticks) = mpsc::sync_channel(0);
    let watchdog = WatchdogConfig { hard_timeout_s: 0.01, ..WatchdogConfig::default() };
    let settings = Settings { watchdog, remote_prefill: true, ..pool(8, 4) };
    // The watchdog gets no time until the test hands it one.
    let bootstrap = Bootstrap::new(&settings).watchdog(|watchdog| {
        watchdog
            .with_clock(move || ticks.recv().unwrap_or_default())
            .with_action(move |_| report.send(()).unwrap())
    });
    let mut engine = bootstrap.start(|_, _| Ok(SimWorker::default())).unwrap();
    engine.submit(request(1, 0..5, 1)).unwrap();
    while engine.step().unwrap() != Progress::Waiting {}
    (0..4).for_each(|hours| tick.send(Duration::from_secs(3600 * hours)).unwrap());
    drop(tick);
    drop(engine);
    assert_eq!(alarms.try_iter().count(), 0);
}

#[test]
fn a_step_has_room_for_its_padding_in_a_tiny_pool() {
    let settings = Settings { max_running: 16, draft_tokens: 2, ..pool(2, 4) };
    assert_eq!(Dimensions::new(&settings, &Model::default()).unwrap().max_step_tokens, 48);
}

#[test]
fn what_cannot_work_is_refused_by_the_name_of_its_setting() {
    let base = || pool(8, 4);
    let worker = WorkerOptions { total_memory_fraction: Some(0.1), ..<_>::default() };
    let short = sized(ModelShape::new(32, GQA, 2), Settings { worker, ..Settings::default() });
    assert_eq!(short.unwrap_err().key, "worker.total_memory_fraction");
    for (key, settings) in [
        ("capacity", Settings::default()),
        ("capacity", Settings { capacity: Some(3), ..base() }),
        ("page_size", Settings { page_size: 0, ..base() }),
        ("max_running", Settings { max_running: 2_000_000_000, ..base() }),
        ("conservativeness", Settings { conservativeness: f64::NAN, ..base() }),
        ("window", Settings { full_layers: false, ..base() }),
        ("int8_checkpoints", Settings { int8_checkpoints: true, ..base() }),
        ("unified", Settings { unified: true, ..base() }),
        (
            "remote_prefill",
            Settings { remote_prefill: true, capture: Some(Capture::Experts), ..base() },
        ),
    ] {
        assert_eq!(Dimensions::new(&settings, &Model::default()).unwrap_err().key, key);
    }
}

/// Logs its calls. Its first `wait` blocks until it is told to go on.
#[derive(Default)]
struct Logged {
    sim: SimWorker,
    calls: Vec<String>,
    buffer_requests: Option<u32>,
    stall: Option<Receiver<()>>,
}

impl ModelWorker for Logged {
    fn model(&self) -> Model {
        Model { buffer_requests: self.buffer_requests, ..self.sim.model() }
    }

    fn allocate(&mut self, dimensions: &Dimensions) -> Result<(), WorkerError> {
        self.calls.push("allocate".into());
        self.sim.allocate(dimensions)
    }

    fn capture_graph(&mut self, requests: u32, hooks: Hooks<'_>) -> Result<(), WorkerError> {
        self.calls.push(format!("graph {requests}{}", hooks.hidden.map_or("", |_| " with taps")));
        Ok(())
    }

    fn launch(&mut self, batch: &Batch, hooks: Hooks<'_>) -> Result<(), WorkerError> {
        self.sim.launch(batch, hooks)
    }

    fn wait(&mut self, output: &mut StepOutput) -> Result<(), WorkerError> {
        self.stall.take().map(|stall| stall.recv_timeout(Duration::from_secs(60))).transpose()?;
        self.sim.wait(output)
    }
}

fn deferred(settings: &Settings) -> Unfinished<Logged> {
    Bootstrap::new(settings).start_deferred(|_, _| Ok(Logged::default())).unwrap()
}

#[test]
fn graphs_come_after_the_callers_set_up_and_only_if_wanted() {
    let settings = Settings { max_running: 3, hidden_layers: vec![1], ..pool(8, 4) };
    let mut unfinished = deferred(&settings);
    unfinished.worker_mut().calls.push("set-up".into());
    let calls =
        ["allocate", "set-up", "graph 3 with taps", "graph 2 with taps", "graph 1 with taps"];
    assert_eq!(unfinished.finish().unwrap().worker().calls, calls);

    let graphs = batch_policy::Settings::new().with(Field::DisableCudaGraph, true);
    assert_eq!(
        deferred(&Settings { graphs, ..settings }).finish().unwrap().worker().calls,
        ["allocate"]
    );
}

#[test]
fn finishing_validates_against_the_buffers_as_the_set_up_left_them() {
    let mut unfinished = deferred(&Settings { max_running: 8, ..pool(8, 4) });
    assert!(unfinished.policy().is_ok());
    unfinished.worker_mut().buffer_requests = Some(4);
    assert!(matches!(unfinished.finish(), Err(BootstrapError::Policy(_))));
}

#[test]
fn speculation_gets_the_finer_ladder() {
    let sizes = |draft_tokens| {
        let policy =
            deferred(&Settings { max_running: 8, draft_tokens, ..pool(8, 4) }).policy().unwrap();
        policy.ladder().unwrap().sizes().to_vec()
    };
    assert_eq!((sizes(0), sizes(2)), (vec![1, 2, 4, 8], Vec::from_iter(1..=8)));
}

#[test]
fn the_worker_gets_its_options_and_its_failure_is_passed_on() {
    let worker =
        WorkerOptions { device: 3, weight_prefix: Some("talker.".into()), ..<_>::default() };
    let settings = Settings { worker: worker.clone(), ..pool(8, 4) };
    let started = Bootstrap::new(&settings)
        .start::<SimWorker>(|options, _| Err(format!("{options:?}").into()));
    assert!(
        matches!(started, Err(BootstrapError::Worker(error)) if error.to_string() == format!("{worker:?}"))
    );
}

#[test]
fn a_stalled_step_is_reported_once_with_its_requests() {
    let watchdog = WatchdogConfig { hard_timeout_s: 0.05, ..WatchdogConfig::default() };
    let settings = Settings { watchdog, overlap: false, ..pool(8, 4) };
    let ((resume, stall), (report, alarms)) = (mpsc::channel(), mpsc::channel());
    let bootstrap = Bootstrap::new(&settings).watchdog(|watchdog| {
        watchdog.with_action(move |alarm| {
            // A busy machine can stall start-up too.
            if !alarm.dump.request_ids.is_empty() {
                report.send(alarm.dump.request_ids.clone()).unwrap();
                resume.send(()).unwrap();
            }
        })
    });
    let mut engine =
        bootstrap.start(|_, _| Ok(Logged { stall: Some(stall), ..Logged::default() })).unwrap();
    engine.submit(request(7, 0..5, 1)).unwrap();
    assert_eq!(
        (engine.step().unwrap(), engine.step().unwrap()),
        (Progress::Working, Progress::Idle)
    );
    drop(engine);
    assert_eq!(alarms.try_iter().collect::<Vec<_>>(), [[7]]);
}

#[test]
fn experts_move_in_chunks_while_requests_run() {
    for planning_passes in [0, 3] {
        let eplb = Rebalancing {
            interval_passes: 10.try_into().unwrap(),
            planning_passes,
            ..<_>::default()
        };
        let settings = Settings { eplb: Some(eplb), ..pool(64, 64) };
        let mut engine = Bootstrap::new(&settings).start(|_, _| Ok(SimWorker::default())).unwrap();
        engine.submit(request(1, 0..2000, 19)).unwrap();
        while engine.step().unwrap() != Progress::Idle {}
        let report = engine.take_rebalance().unwrap();
        assert!(report.moves > 0 && report.after > report.before, "{report:?}");
    }
}
