use std::{io::Read, num::NonZeroUsize, sync::Mutex, time::Duration};

use batchloom_eplb::{
    Action, Config, Error, Expert, Gpu, Manager, Placement, Report, SingleRank, Update,
};

use crate::support::topology;

const LAYERS: usize = 5;
const EXPERTS: usize = 6;
const SLOTS: usize = 8;

fn every_third(chunk_layers: usize) -> Config {
    Config { chunk_layers: NonZeroUsize::new(chunk_layers), ..Config::every(3.try_into().unwrap()) }
}

/// An engine whose stand-in weights are checked by every token. A pass takes a second.
struct Engine {
    manager: Manager,
    weights: Vec<Vec<Option<Expert>>>,
    passes: u64,
    runs_jobs: bool,
    /// The pass and layers of each update.
    updates: Vec<(u64, Vec<usize>)>,
    reports: Vec<Report>,
}

impl Engine {
    fn new(config: Config) -> Self {
        let placement = Placement::trivial(&topology(SLOTS, 4, 2), LAYERS, EXPERTS).unwrap();
        Self {
            manager: Manager::new(config, &placement).unwrap(),
            weights: placement.layers().iter().map(|map| map.slot_to_expert().to_vec()).collect(),
            passes: 0,
            runs_jobs: true,
            updates: Vec::new(),
            reports: Vec::new(),
        }
    }

    fn now(&self) -> Duration {
        Duration::from_secs(self.passes)
    }

    fn pass(&mut self) -> Action {
        self.passes += 1;
        for layer in 0..LAYERS {
            for rank in self.manager.placement().topology().clone().live_gpus() {
                for (expert, tokens) in (0..).map(Expert).zip([1, 1, 30, 20, 2, 3]) {
                    let slot = self.manager.dispatch()[layer].slot(rank, expert).index();
                    assert_eq!(self.weights[layer][slot], Some(expert));
                    self.manager.counts_mut()[layer * SLOTS + slot] += tokens;
                }
            }
        }
        self.manager.tick(self.now(), &mut SingleRank).unwrap()
    }

    fn apply(&mut self, update: &Update) {
        for (layer, transfers) in &update.layers {
            transfers.apply(&mut self.weights[*layer], Some).unwrap();
        }
        self.updates.push((self.passes, update.layers.iter().map(|(layer, _)| *layer).collect()));
        self.reports.extend(self.manager.commit(self.now() + Duration::from_millis(250)).unwrap());
    }

    fn run(&mut self, passes: usize) -> &mut Self {
        for _ in 0..passes {
            match self.pass() {
                Action::Update(update) => self.apply(&update),
                Action::Plan(job) if self.runs_jobs => drop(std::thread::spawn(move || job.run())),
                Action::Plan(_) | Action::None => {}
            }
        }
        self
    }

    fn update_passes(&self) -> Vec<u64> {
        self.updates.iter().map(|(pass, _)| *pass).collect()
    }
}

/// What the manager logs during `body`, which must stay under a pipe's capacity.
fn logs(body: impl FnOnce()) -> String {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let subscriber = tracing_subscriber::fmt().without_time().with_level(false).with_target(false);
    // With a single subscriber, tracing would cache the disinterest of another test's thread.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    tracing::subscriber::with_default(
        subscriber.with_writer(Mutex::new(writer.try_clone().unwrap())).finish(),
        body,
    );
    std::io::Write::write_all(&mut &writer, b"\0").unwrap();
    let bytes = std::io::BufReader::new(&mut reader).bytes().map(Result::unwrap);
    String::from_utf8(bytes.take_while(|&byte| byte != 0).collect()).unwrap()
}

#[test]
fn one_chunk_is_applied_on_the_planning_tick() {
    for chunk_layers in [0, 5, 9] {
        let mut engine = Engine::new(every_third(chunk_layers));
        assert_eq!(engine.run(11).update_passes(), [4, 7, 10]);
        let [first, second, _] = engine.reports[..] else { panic!("{:?}", engine.reports) };
        assert!(first.after > first.before && first.moves > 0);
        assert_eq!((second.moves, second.elapsed), (0, Duration::from_millis(250)));
    }
}

#[test]
fn several_chunks_are_applied_on_the_following_ticks() {
    let mut engine = Engine::new(every_third(2));
    let expected = [(5, vec![0, 1]), (6, vec![2, 3]), (7, vec![4]), (11, vec![0, 1])];
    assert_eq!(engine.run(11).updates, expected);
    assert_eq!(engine.reports.len(), 1);
}

#[test]
fn dense_layers_are_left_out_of_chunks() {
    let mut engine = Engine::new(Config { dense_layers: vec![0], ..every_third(2) });
    let before = engine.manager.placement().layers()[0].clone();
    assert_eq!(engine.run(7).updates, [(5, vec![1, 2]), (6, vec![3, 4])]);
    assert_eq!(engine.manager.placement().layers()[0], before);
}

#[test]
fn a_reset_restarts_the_count_and_drops_pending_chunks() {
    let mut engine = Engine::new(every_third(2));
    let start = engine.manager.placement().clone();
    engine.run(5).manager.reset();
    assert_ne!(engine.manager.placement().layers()[..2], start.layers()[..2]);
    assert_eq!(engine.run(4).manager.placement().layers()[2..], start.layers()[2..]);
    assert_eq!(engine.run(1).update_passes(), [5, 10]);
}

#[test]
fn an_update_waits_for_its_commit_and_outlives_a_reset() {
    let mut engine = Engine::new(every_third(2));
    assert!(matches!(engine.manager.commit(Duration::ZERO), Err(Error::NoUpdate)));
    let Action::Update(update) = engine.run(4).pass() else { panic!("no update") };
    let forced = engine.manager.rebalance_now(Duration::ZERO, &mut SingleRank);
    assert!(matches!(forced, Err(Error::UpdateOutstanding)));
    engine.run(2).manager.reset();
    engine.apply(&update);
    assert_eq!(engine.run(5).update_passes(), [7, 12]);
}

#[test]
fn an_abandoned_update_changes_nothing() {
    let mut engine = Engine::new(every_third(0));
    assert!(matches!(engine.run(3).pass(), Action::Update(_)));
    engine.manager.abandon();
    assert_eq!(engine.run(3).update_passes(), [7]);
}

#[test]
fn ranks_switch_on_the_same_pass_whoever_runs_the_plan() {
    let [threaded, inline] = [true, false].map(|runs_jobs| {
        let mut engine =
            Engine { runs_jobs, ..Engine::new(Config { planning_passes: 2, ..every_third(0) }) };
        assert_eq!(engine.run(12).update_passes(), [6, 11]);
        engine
    });
    assert_eq!(threaded.manager.placement(), inline.manager.placement());
}

#[test]
fn a_utilisation_above_the_threshold_skips_the_rebalance() {
    // The GPUs of the trivial layout get 4, 200, 20 and 4 tokens.
    let utilisation = 228.0 / 200.0 / 4.0;
    assert_eq!(
        Engine::new(Config { threshold: utilisation + 1e-9, ..every_third(0) })
            .run(4)
            .update_passes(),
        [4]
    );
    let log = logs(|| {
        assert_eq!(Engine::new(Config { threshold: 0.2, ..every_third(0) }).run(7).updates, [])
    });
    let skip = "[EPLBManager] rebalance start\n[EPLBManager] Skipped ep rebalancing: current GPU \
                utilization 0.29 > minimum rebalance threshold 0.20\n";
    assert_eq!(
        log,
        format!("[EPLBManager] system started, will rebalance per 3 iterations.\n{skip}{skip}")
    );
}

#[test]
fn a_perfect_utilisation_is_not_above_the_default_threshold() {
    let placement = Placement::trivial(&topology(2, 2, 1), 1, 2).unwrap();
    let mut manager = Manager::new(Config::default(), &placement).unwrap();
    manager.record(0, &[5, 5]).unwrap();
    assert!(matches!(manager.tick(Duration::ZERO, &mut SingleRank), Ok(Action::None)));
    assert!(manager.rebalance_now(Duration::ZERO, &mut SingleRank).unwrap().is_some());
}

#[test]
fn rank_zero_logs_the_layouts_and_only_whole_rebalances_are_timed() {
    let headings = |rank, chunk_layers| {
        let config = Config { rank: Gpu(rank), log_layouts: true, ..every_third(chunk_layers) };
        let log = logs(|| {
            assert_eq!(
                Engine::new(config).run(if chunk_layers == 0 { 4 } else { 7 }).reports.len(),
                1
            )
        });
        log.lines()
            .filter_map(|line| line.strip_prefix("[EPLBManager] rebalance "))
            .collect::<Vec<_>>()
            .join("|")
    };
    assert_eq!(
        headings(0, 0),
        "start|layout before:|layout target:|layout diff:|layout after:|end time=0.250s"
    );
    assert_eq!(headings(1, 2), "start|end");
}

#[test]
fn a_rebalance_on_demand_replaces_pending_chunks() {
    let mut engine = Engine::new(every_third(2));
    let update = engine.run(5).manager.rebalance_now(Duration::ZERO, &mut SingleRank).unwrap();
    engine.apply(&update.unwrap());
    assert_eq!(engine.run(4).updates[1..], [(5, vec![0, 1, 2, 3, 4]), (9, vec![0, 1])]);
}

#[test]
fn a_lost_gpu_is_repaired_whatever_the_threshold_and_budget() {
    let mut engine = Engine::new(Config { threshold: 0.0, max_moves: Some(0), ..every_third(2) });
    let too_many =
        engine.run(2).manager.set_dead([Gpu(0), Gpu(1)], Duration::ZERO, &mut SingleRank);
    assert!(matches!(too_many, Err(Error::TooFewSlots { .. })));
    assert!(engine.manager.set_dead([Gpu(1)], Duration::ZERO, &mut SingleRank).unwrap().is_some());
    engine.manager.abandon();
    let Action::Update(update) = engine.pass() else { panic!("no second try") };
    engine.weights.iter_mut().for_each(|layer| layer[2..4].fill(None));
    engine.apply(&update);
    assert_eq!(engine.run(9).updates, [(3, vec![0, 1, 2, 3, 4])]);
}

#[test]
fn the_buffer_may_equal_the_interval_but_not_exceed_it() {
    let placement = Placement::trivial(&topology(2, 2, 1), 1, 2).unwrap();
    let with_buffer = |passes| {
        Manager::new(
            Config { buffer_passes: NonZeroUsize::new(passes), ..every_third(0) },
            &placement,
        )
    };
    assert!(with_buffer(3).is_ok() && with_buffer(0).is_ok());
    assert!(matches!(with_buffer(4), Err(Error::IntervalTooShort { interval: 3, buffer: 4 })));
    assert!(Manager::new(Config { threshold: f64::NAN, ..Config::default() }, &placement).is_err());
}
