//! Random calls on tiny pools of every layout, with an audit after each.

use std::{num::NonZeroU32, time::Duration};

use batchloom_pool_alloc::{PoolId, TokenCount};
use batchloom_prefix_cache::{
    ChunkCache, Eviction, Holder, KvManager, Layout, MediaSpan, Namespace,
};
use proptest::{collection::vec, option, prelude::*, sample::select};

use crate::{
    books::{Books, is_obtainable},
    engine::{Engine, Outcome, Request},
    rig,
};

const MAX_RUNNING: usize = 4;
const MAX_TOKENS: usize = 28;

#[derive(Debug, Clone)]
struct Setup {
    layout: Layout,
    /// `None` is the chunk cache.
    eviction: Option<Eviction>,
    /// Tokens in the two paged pools, then states, checkpoints and rows.
    sizes: [u32; 5],
    /// Steps that may be in flight. With none, the engine never calls `launch`.
    depth: usize,
}

#[derive(Debug, Clone)]
enum Op {
    Start(Request),
    /// Tokens for each running sequence.
    Step(Vec<usize>, Outcome),
    Complete(Outcome),
    Cancel(usize, usize),
    RollBack(usize, usize),
    Release(usize),
    Invalidate(Option<Namespace>),
    Pin(u64, Request, u64),
    ExpirePins(u64),
}

fn setups() -> impl Strategy<Value = Setup> {
    let states = (1..3u32, 1..4u32, any::<bool>()).prop_map(|(a, b, c)| rig::states(a, b, c));
    let parts = (1..5u32, option::of(1..10u32), option::of(states), prop::bool::weighted(0.3));
    let layouts = parts.prop_map(|(page, window, states, bigram)| Layout {
        window: window.and_then(NonZeroU32::new),
        states,
        bigram,
        ..rig::plain(page)
    });
    let eviction = option::weighted(0.9, select(&Eviction::ALL[..]));
    (layouts, eviction, [12..90u32, 8..70, 1..10, 0..5, 0..6], 0..4usize)
        .prop_map(|(layout, eviction, sizes, depth)| Setup { layout, eviction, sizes, depth })
}

fn namespaces() -> impl Strategy<Value = Namespace> {
    let part = |chance| option::weighted(chance, select(&["x", "x", "y"][..]).prop_map(Box::from));
    let salt_from = select(&[0, 0, 2, 4, 5][..]).prop_map(TokenCount);
    (part(0.35), salt_from, part(0.1)).prop_map(|(salt, salt_from, adapter)| Namespace {
        salt,
        salt_from,
        adapter,
        weights: 0,
    })
}

/// Mostly zeros, so that prompts share long prefixes and part anywhere.
fn requests() -> impl Strategy<Value = Request> {
    let tokens = vec(prop::bool::weighted(0.06).prop_map(u32::from), MAX_TOKENS);
    let span = (select(&[0, 4, 5, 12][..]), 0..2u8).prop_map(|(start, digest)| MediaSpan {
        start: TokenCount(start),
        len: TokenCount(2),
        digest: [digest].into(),
    });
    let media = option::weighted(0.2, span).prop_map(Vec::from_iter);
    (tokens, 0..MAX_TOKENS, namespaces(), media, option::of(-1..2), prop::bool::weighted(0.9))
        .prop_map(|(tokens, prompt, namespace, media, priority, inserts)| Request {
            tokens,
            prompt,
            namespace,
            media,
            priority,
            inserts,
        })
}

fn ops() -> impl Strategy<Value = Vec<Op>> {
    let outcomes = || {
        let rejected = prop_oneof![5 => Just(0), 1 => 1..4usize];
        (prop::bool::weighted(0.7), prop::bool::weighted(0.8), rejected)
            .prop_map(|(commit, knows_next, rejected)| Outcome { commit, knows_next, rejected })
    };
    let lengths = vec(prop_oneof![0..3usize, 1..14usize], MAX_RUNNING);
    let op = prop_oneof![
        8 => requests().prop_map(Op::Start),
        16 => (lengths, outcomes()).prop_map(|(lengths, outcome)| Op::Step(lengths, outcome)),
        4 => outcomes().prop_map(Op::Complete),
        2 => (0..MAX_RUNNING, 1..9usize).prop_map(|(index, tokens)| Op::Cancel(index, tokens)),
        2 => (0..MAX_RUNNING, 1..9usize).prop_map(|(index, tokens)| Op::RollBack(index, tokens)),
        6 => (0..MAX_RUNNING).prop_map(Op::Release),
        1 => option::weighted(0.8, namespaces()).prop_map(Op::Invalidate),
        3 => (0..3u64, requests(), 0..9u64).prop_map(|(id, key, until)| Op::Pin(id, key, until)),
        1 => (0..9u64).prop_map(Op::ExpirePins),
    ];
    vec(op, 0..100)
}

fn apply(engine: &mut Engine, depth: usize, op: Op) {
    let running = engine.running();
    match op {
        Op::Start(request) if running < MAX_RUNNING => drop(engine.start(request)),
        Op::Step(lengths, outcome) => {
            if engine.in_flight() == depth {
                engine.complete(outcome);
            }
            let shares = (0..running).zip(lengths);
            let step: Vec<_> = shares.filter_map(|(at, tokens)| engine.plan(at, tokens)).collect();
            match depth {
                0 => step.iter().for_each(|work| engine.finish(work, usize::MAX, outcome)),
                _ => engine.launch(step),
            }
        }
        Op::Complete(outcome) => engine.complete(outcome),
        Op::Cancel(index, tokens) if index < running => {
            if let Some(work) = engine.plan(index, tokens) {
                engine.cancel(index, work);
            }
        }
        Op::RollBack(index, tokens) if index < running => engine.roll_back(index, tokens),
        Op::Release(index) if running > 0 => engine.release(index % running),
        Op::Invalidate(namespace) => engine.invalidate(namespace),
        Op::Pin(id, request, until) => engine.pin(id, &request, Duration::from_secs(until)),
        Op::ExpirePins(now) => engine.expire_pins(Duration::from_secs(now)),
        _ => {}
    }
}

/// Returns the books after each call. Events start, or start again, before the calls in `listen`.
fn run(setup: &Setup, ops: &[Op], collide: bool, listen: &[usize]) -> Vec<Books> {
    let Setup { layout, eviction, sizes: [full, window, states, checkpoints, rows], depth } =
        *setup;
    let page = layout.page.get();
    let pools = rig::pools(full / page, window / page, states, checkpoints, rows);
    let cache = match eviction {
        Some(eviction) => rig::radix(layout, eviction, collide),
        None => Box::new(ChunkCache::new(layout)),
    };
    let mut engine = Engine::new(KvManager::new(pools, cache));
    let history = ops.iter().enumerate().map(|(index, op)| {
        if listen.contains(&index) {
            engine.start_events();
        }
        apply(&mut engine, depth, op.clone());
        engine.follow_events();
        engine.check_pins();
        engine.audit()
    });
    let history = history.collect();

    while engine.running() > 0 {
        engine.release(0);
    }
    while engine.in_flight() > 0 {
        engine.complete(Outcome { commit: false, knows_next: false, rejected: 0 });
    }
    engine.expire_pins(Duration::MAX);
    let idle = engine.audit();
    engine.invalidate(None);
    let flushed = engine.audit();
    for pool in PoolId::ALL {
        assert!(idle.of(pool).all(|(_, holder)| is_obtainable(holder)), "{idle:?}");
        assert!(flushed.of(pool).all(|(_, holder)| holder == Holder::Free), "{flushed:?}");
    }
    history
}

proptest! {
    #[test]
    fn every_call_keeps_the_books_and_every_hit_is_right(setup in setups(), ops in ops()) {
        run(&setup, &ops, false, &[]);
    }

    #[test]
    fn events_alone_tell_what_is_cached(setup in setups(), ops in ops(), listen in [0..20usize, 0..200]) {
        run(&setup, &ops, false, &listen);
    }

    #[test]
    fn f19_the_hasher_changes_no_id_and_no_victim(setup in setups(), ops in ops()) {
        prop_assert_eq!(run(&setup, &ops, false, &[]), run(&setup, &ops, true, &[]));
    }
}
