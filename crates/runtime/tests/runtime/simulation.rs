//! Random settings, arrivals and aborts on pools of a few pages, with everything checked in every step.

use std::{
    collections::BTreeMap,
    env,
    num::{NonZeroU32, NonZeroUsize},
    panic,
    time::Duration,
};

use batchloom_runtime::{
    pool_alloc::{PerPool, PoolId, TokenCount},
    prefix_cache::{Eviction, Namespace, Token},
    sim::{self, SimOptions, SimWorker},
    *,
};
use proptest::prelude::ProptestConfig;

use crate::rig::pool;

/// So small that outputs often repeat what other requests have cached.
const VOCABULARY: u32 = 3;
const HIDDEN_LAYER: usize = 2;
const SESSIONS: u32 = 3;

struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: u32) -> u32 {
        self.0 = self.0.wrapping_mul(0x5851_F42D_4C95_7F2D).wrapping_add(0x1405_7B7E_F767_814F);
        let bits = (self.0 ^ self.0 >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 32;
        ((bits * u64::from(bound)) >> 32) as u32
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.below(odds) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u32) as usize]
    }

    fn maybe<T>(&mut self, odds: u32, roll: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.one_in(odds).then(|| roll(self))
    }
}

fn settings(dice: &mut Dice) -> Settings {
    // States are saved every 64 tokens, which only the larger pages reach.
    let state_slots = dice.maybe(3, |dice| 1 + dice.below(10));
    let page =
        dice.pick(if state_slots.is_some() { &[8, 16, 32, 64, 64] } else { &[1, 2, 3, 4, 8] });
    let window = dice.maybe(3, |dice| 1 + dice.below(3 * page));
    let remote_prefill = dice.one_in(6);
    let full_layers = window.is_none() || !dice.one_in(4);
    let pools = [full_layers, window.is_some(), state_slots.is_some()];
    let interval_passes = NonZeroUsize::new(7).unwrap();
    Settings {
        clamp_output: dice.one_in(4),
        cache: !dice.one_in(8),
        eviction: dice.pick(&Eviction::ALL),
        pin_percent: dice.pick(&[25, 100]),
        queue: dice.pick(&[QueueOrder::Fcfs, QueueOrder::Lpm, QueueOrder::Priority]),
        max_running: 1 + dice.below(6),
        max_waiting: dice.maybe(6, |dice| 1 + dice.below(4)),
        overtake_limit: dice.below(4),
        preempt_margin: dice.below(2),
        chunk: dice.pick(&[0, 1 + page / 2, page, 2 * page + 1, 8192]),
        prefill_tokens: 1 + dice.below(6 * page),
        mixed: dice.one_in(3),
        overlap: !dice.one_in(4),
        conservativeness: dice.pick(&[0.0, 0.0, 1.0]),
        window,
        window_ratio: dice.pick(&[0.4, 0.8, 1.0]),
        full_layers,
        state_slots,
        int8_checkpoints: state_slots.is_some() && dice.one_in(3),
        checkpoint_slots: dice.maybe(2, |dice| 1 + dice.below(3)),
        unified: pools.into_iter().filter(|&has| has).count() > 1 && dice.one_in(3),
        draft_tokens: dice.maybe(4, |dice| 1 + dice.below(5)).unwrap_or(0),
        dcp: dice.pick(&[1, 1, 1, 1, 2]),
        remote_prefill,
        transfer_rows: dice.below(3),
        capture: dice
            .pick(&[None, Some(Capture::Experts), Some(Capture::Indexer)])
            .filter(|_| !remote_prefill),
        capture_budget_mib: 2,
        hidden_layers: Vec::from_iter((!remote_prefill && dice.one_in(4)).then_some(HIDDEN_LAYER)),
        eplb: dice.maybe(30, |_| Rebalancing { interval_passes, ..Rebalancing::default() }),
        ..pool(3 + dice.below(12), page)
    }
}

/// What a request that was taken must come to.
struct Expected {
    prompt: Vec<Token>,
    namespace: Namespace,
    outputs: u32,
    stop: Option<Token>,
    session: Option<u64>,
    rows_from: Option<usize>,
    hidden_from: Option<usize>,
    streamed: Option<Vec<Token>>,
    aborted: bool,
}

struct Simulation {
    dice: Dice,
    settings: Settings,
    engine: Engine<SimWorker>,
    pending: BTreeMap<u64, Expected>,
    histories: BTreeMap<u64, Vec<Token>>,
    /// Every prompt so far with all that it could generate, for new prompts to start with.
    texts: Vec<(Namespace, Vec<Token>)>,
    /// Positions that were asked for, which bound the steps that may be needed.
    work: u64,
}

impl Simulation {
    fn submit(&mut self) {
        let (dice, settings) = (&mut self.dice, &self.settings);
        let page = settings.page_size * settings.dcp;
        let session = dice.maybe(3, |dice| dice.below(SESSIONS).into());
        if let Some(id) = session.filter(|id| !self.histories.contains_key(id)) {
            let now = self.engine.now();
            match self.engine.runtime_mut().open_session(SessionId(id), now) {
                Ok(()) => self.histories.insert(id, Vec::new()),
                Err(refusal) => return assert_eq!(refusal, Refusal::SessionOpen(SessionId(id))),
            };
        }
        let history = session.map_or(Vec::new(), |id| self.histories[&id].clone());
        let mut new = Vec::new();
        if history.is_empty() && !self.texts.is_empty() && !dice.one_in(4) {
            let (_, text) = &self.texts[dice.below(self.texts.len() as u32) as usize];
            new.extend(text.iter().take(dice.below(8 * page) as usize));
        }
        let len = dice.pick(&[2, page + 1, 4 * page]);
        new.extend((0..dice.below(len)).map(|_| dice.below(VOCABULARY)));
        let prompt = [history, new.clone()].concat();

        // Ids are few, so they are reused while frees of their last holders still wait.
        let id = u64::from(dice.below(12));
        let most = dice.pick(&[3, 2 * page, 5 * page]);
        let mut request = Request::new(RequestId(id), new, dice.below(most));
        let position =
            |dice: &mut Dice| TokenCount(dice.below(prompt.len() as u32 + 1) * dice.below(2));
        request.stop_tokens.extend(dice.maybe(4, |dice| dice.below(VOCABULARY)));
        request.priority = dice.maybe(2, |dice| dice.below(5) as i32 - 2);
        request.namespace.salt = dice.maybe(8, |_| "tenant".into());
        request.insert = !dice.one_in(8);
        request.pin = dice.maybe(8, |dice| Pin {
            id: PinId(dice.below(3).into()),
            tokens: TokenCount(dice.below(4 * page)),
            lasts: Duration::from_millis(dice.below(3000).into()),
        });
        request.session = session.map(SessionId);
        request.stream = dice.one_in(2);
        request.rows_from = dice.maybe(2, position).filter(|_| settings.capture.is_some());
        request.hidden_from =
            dice.maybe(2, position).filter(|_| !settings.hidden_layers.is_empty());
        let expected = Expected {
            namespace: request.namespace.clone(),
            outputs: request.max_new_tokens,
            stop: request.stop_tokens.first().copied(),
            session,
            rows_from: request.rows_from.map(TokenCount::as_usize),
            hidden_from: request.hidden_from.map(TokenCount::as_usize),
            streamed: request.stream.then(Vec::new),
            aborted: false,
            prompt,
        };
        match self.engine.submit(request) {
            Ok(()) => {
                self.collect();
                let output = sim::expected_output(&expected.prompt, Some(VOCABULARY));
                let text: Vec<_> = expected
                    .prompt
                    .iter()
                    .copied()
                    .chain(output.take(expected.outputs as usize))
                    .collect();
                self.work += text.len() as u64;
                self.texts.push((expected.namespace.clone(), text));
                assert!(self.pending.insert(id, expected).is_none());
            }
            Err(Refusal::DuplicateId(_)) => assert!(self.pending.contains_key(&id)),
            Err(Refusal::EmptyPrompt) => assert!(expected.prompt.is_empty()),
            Err(Refusal::SessionBusy(_)) => {
                assert!(self.pending.values().any(|it| it.session == session))
            }
            Err(Refusal::QueueFull(len)) => assert!(len >= self.settings.max_waiting.unwrap()),
            Err(Refusal::TooLarge { .. } | Refusal::TooManySlabs { .. }) => {
                // Whatever is refused would not fit with all its pages in every pool.
                let Dimensions { layout, pools, slabs, slab_weights, .. } =
                    *self.engine.runtime().dimensions();
                let positions = expected.prompt.len() as u32 + expected.outputs.saturating_sub(1);
                let pages = layout.page.pages_for(TokenCount(positions)).0;
                let need = PerPool::from_fn(|pool| {
                    pools[pool].min(1)
                        * if matches!(pool, PoolId::Full | PoolId::Window) { pages } else { 1 }
                });
                assert!(
                    !need.saturating_sub(pools).is_zero()
                        || need.weighted(slab_weights) > slabs.into()
                );
            }
            Err(refusal) => panic!("{refusal}"),
        }
    }

    fn disturb(&mut self) {
        let (id, session) = (self.dice.below(12).into(), self.dice.below(SESSIONS).into());
        match self.dice.below(8) {
            0..4 => {
                let expected = self.pending.get_mut(&id).map(|expected| expected.aborted = true);
                assert_eq!(self.engine.abort(RequestId(id)).unwrap(), expected.is_some());
            }
            4 | 5 if self.histories.remove(&session).is_some() => {
                self.engine.runtime_mut().close_session(SessionId(session)).unwrap();
            }
            6 => self
                .engine
                .runtime_mut()
                .invalidate(self.dice.maybe(2, |_| Namespace::default()).as_ref()),
            _ => drop(self.engine.runtime_mut().unpin(PinId(session))),
        }
        self.collect();
    }

    fn step(&mut self) -> Progress {
        let progress = self.engine.step().unwrap_or_else(|error| panic!("{error}\n{error:?}"));
        if progress == Progress::Waiting {
            let worker = self.engine.worker_mut();
            worker.sleep_until(worker.next_transfer().expect("the runtime waits for nothing"));
        }
        self.collect();
        progress
    }

    fn collect(&mut self) {
        for (id, token) in self.engine.runtime_mut().take_tokens() {
            self.pending.get_mut(&id.0).unwrap().streamed.as_mut().unwrap().push(token);
        }
        while let Some(completion) = self.engine.runtime_mut().take_completion() {
            let expected = self.pending.remove(&completion.id.0).expect("one result a request");
            self.check(completion, expected);
        }
    }

    fn check(&mut self, got: Completion, expected: Expected) {
        let Expected { prompt, stop, .. } = &expected;
        let output = sim::expected_output(prompt, Some(VOCABULARY)).take(got.output.len());
        assert_eq!(got.output, output.collect::<Vec<_>>());
        assert_eq!(got.prompt_tokens, TokenCount::of(prompt));
        assert!(expected.streamed.as_ref().is_none_or(|streamed| *streamed == got.output));
        let stopped_at = got.output.iter().position(|token| Some(*token) == *stop);
        assert_eq!(
            stopped_at.map(|at| at + 1),
            (got.finish == Finish::Stop).then_some(got.output.len())
        );
        let shortfall = expected.outputs as usize - got.output.len();
        match got.finish {
            Finish::Length => assert!(shortfall == 0 || self.settings.clamp_output),
            Finish::Stop => {}
            Finish::Aborted => assert!(expected.aborted),
            Finish::Displaced => assert!(self.settings.max_waiting.is_some()),
            Finish::TransferFailed => assert!(self.settings.remote_prefill),
            finish => panic!("request {} ended as {finish}", got.id),
        }
        // Its own text is one of those that begin with the hit.
        let hit = &prompt[..got.hit_tokens.as_usize()];
        let sources =
            self.texts.iter().filter(|it| it.0 == expected.namespace && it.1.starts_with(hit));
        assert!(hit.len() < prompt.len() && (hit.is_empty() || sources.count() > 1));
        if !got.finish.is_complete() {
            return;
        }

        let text = [&prompt[..], &got.output].concat();
        assert_eq!(got.rows.is_some(), expected.rows_from.is_some());
        if let (Some(rows), Some(from)) = (got.rows, expected.rows_from) {
            let rows = rows.unwrap();
            let all = sim::expected_rows(&text[..text.len() - 1], self.settings.capture.unwrap());
            let [_, layers, k] = rows.shape();
            assert_eq!(rows.to_vec(), all[all.len().min(from * layers * k)..]);
        }
        if let Some(from) = expected.hidden_from {
            let all = sim::expected_hidden(&text[..prompt.len().max(text.len() - 1)], HIDDEN_LAYER);
            let got = got.hidden.into_iter().flat_map(|(_, states)| states);
            assert_eq!(got.collect::<Vec<_>>(), all[2 * from..]);
        }
        if let Some(history) = expected.session.and_then(|id| self.histories.get_mut(&id)) {
            *history = text;
        }
    }
}

fn simulate(seed: u64) -> Stats {
    let mut dice = Dice(seed);
    let settings = settings(&mut dice);
    let (vocabulary, fail_transfers) = (Some(VOCABULARY), NonZeroU32::new(7));
    let options =
        SimOptions { vocabulary, fail_transfers, thorough: true, ..SimOptions::default() };
    let engine = Bootstrap::new(&settings).start(|_, _| Ok(SimWorker::new(options))).unwrap();
    let (pending, histories) = (BTreeMap::new(), BTreeMap::new());
    let mut simulation =
        Simulation { dice, settings, engine, pending, histories, texts: Vec::new(), work: 0 };
    let pace = simulation.dice.pick(&[2, 6, 3 * simulation.settings.page_size]);
    for _ in 0..25 {
        simulation.submit();
        for _ in 0..simulation.dice.below(pace) {
            simulation.step();
            if simulation.dice.one_in(4 * pace) {
                simulation.disturb();
            }
        }
    }
    // Even if it were retracted after every token, a request would need no more than this.
    let longest = simulation.texts.iter().map(|(_, text)| text.len() as u64).max().unwrap_or(0);
    let bound = 10 + 4 * simulation.work * longest;
    assert!((0..bound).any(|_| simulation.step() == Progress::Idle), "the requests do not end");
    assert!(simulation.pending.is_empty());

    let runtime = simulation.engine.runtime_mut();
    simulation.histories.keys().for_each(|&id| runtime.close_session(SessionId(id)).unwrap());
    runtime.flush().unwrap();
    runtime.audit().unwrap();
    assert!(runtime.snapshot().pools().all(|pool| pool.available == pool.total));
    runtime.stats()
}

fn simulate_or_explain(seed: u64) -> Stats {
    panic::catch_unwind(|| simulate(seed)).unwrap_or_else(|_| {
        panic!(
            "repeat with `cargo xtask simulate --from {seed} --seeds 1`\n{:?}",
            settings(&mut Dice(seed))
        )
    })
}

#[test]
fn every_request_ends_once_and_right_in_every_mode() {
    let first: u64 = env::var("PROPTEST_RNG_SEED").map_or(1, |seed| seed.parse().unwrap());
    let seeds = (0..ProptestConfig::default().cases).map(|case| first.wrapping_add(case.into()));
    let runs: Vec<_> = seeds.map(simulate_or_explain).collect();
    type Count = fn(&Stats) -> u64;
    let mechanisms: [(&str, Count); 10] = [
        ("hits", |it| it.hit_tokens),
        ("retractions", |it| it.retractions - it.preemptions),
        ("preemptions", |it| it.preemptions),
        ("waits for a prefix", |it| it.prefix_waits),
        ("swaps", |it| it.swapped_pages),
        ("resumed sessions", |it| it.sessions_resumed),
        ("released sessions", |it| it.sessions_released),
        ("restored states", |it| it.states_restored),
        ("rejected drafts", |it| it.drafts - it.accepted_drafts),
        ("transfers", |it| it.transfers),
    ];
    for (name, count) in mechanisms {
        let seeds = runs.iter().filter(|stats| count(stats) > 0).count();
        println!("{name}: {seeds} of {} seeds", runs.len());
        assert!(seeds > 0 || runs.len() < 256, "no seed has {name}");
    }
}
