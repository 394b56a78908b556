//! CPU time of the sequence API on trees of awkward shapes. Each figure is the best of five runs.

#[path = "../tests/cache/rig.rs"]
#[expect(dead_code, reason = "shared with the tests")]
mod rig;

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::Duration,
};

use batchloom_pool_alloc::TokenCount;
use batchloom_prefix_cache::{Eviction, Key, KvManager, Token};
use cpu_time::ThreadTime;

const MANY: u32 = 100_000;

/// Each part's name, and its time for one operation.
type Timings = Vec<(&'static str, Duration)>;

fn manager(page: u32, pages: u32, eviction: Eviction) -> KvManager {
    KvManager::new(rig::pools(pages, 0, 0, 0, 0), rig::radix(rig::plain(page), eviction, false))
}

fn time(operations: u32, work: impl FnOnce()) -> Duration {
    let started = ThreadTime::now();
    work();
    started.elapsed() / operations
}

fn serve_all(kv: &mut KvManager, prompts: &[Vec<Token>], hit_at_least: u32) -> Duration {
    time(prompts.len() as u32, || {
        prompts.iter().for_each(|it| assert!(rig::serve(kv, Key::new(it)) >= hit_at_least));
    })
}

/// 1,024 unevenly popular system prompts, each followed by text of its own.
fn fan_out(eviction: Eviction, events: bool) -> Duration {
    let draw = |index: u32, which: u8| {
        BuildHasherDefault::<DefaultHasher>::new().hash_one((index, which)) as u32
    };
    let prompt = |index| {
        let tenant = (draw(index, 0) % 1024).min(draw(index, 1) % 1024);
        let text = |piece: u32, len| (0..len).map(move |offset| piece << 8 | offset);
        text(tenant, 64 + tenant % 128)
            .chain(text(1024 + index, 16 + draw(index, 2) % 128))
            .collect()
    };
    let prompts: Vec<Vec<Token>> = (0..30_000).map(prompt).collect();
    let mut kv = manager(16, 1 << 16, eviction);
    if events {
        kv.start_events();
    }
    time(prompts.len() as u32, || {
        for prompt in &prompts {
            rig::serve(&mut kv, Key::new(prompt));
            kv.take_events();
        }
    })
}

fn short_prompts(eviction: Eviction) -> Timings {
    vec![
        ("30,000 short prompts", fan_out(eviction, false)),
        ("  with events on", fan_out(eviction, true)),
    ]
}

fn long_prompt(eviction: Eviction) -> Timings {
    let mut kv = manager(16, 3 << 15, eviction);
    let [first, second] = [0, 1 << 20].map(|from| [rig::tokens(from..from + (1 << 20))]);
    let twigs: Vec<_> = (1..=100).map(|pages| first[0][..pages * 16 + 1].to_vec()).collect();
    vec![
        ("1M-token prompt: insert", serve_all(&mut kv, &first, 0)),
        ("  hit", serve_all(&mut kv, &first, (1 << 20) - 16)),
        ("  split it near the top", serve_all(&mut kv, &twigs, 16)),
        ("  evict half for another", serve_all(&mut kv, &second, 0)),
    ]
}

fn wide(eviction: Eviction) -> Timings {
    let mut kv = manager(16, MANY + 2, eviction);
    let leaves =
        |from| Vec::from_iter((from..from + MANY).map(|it| rig::tokens((0..16).chain([it; 17]))));
    let (first, second) = (leaves(0), leaves(MANY));
    vec![
        ("100,000 leaves of one node: insert", serve_all(&mut kv, &first, 0)),
        ("  hit", serve_all(&mut kv, &first, 32)),
        ("  evict one and insert one", serve_all(&mut kv, &second, 16)),
        ("  invalidate all", time(1, || kv.invalidate(None))),
    ]
}

fn deep(eviction: Eviction) -> Timings {
    let mut kv = manager(1, MANY, eviction);
    let [first, second] = [0, MANY].map(|from| [rig::tokens(from..from + MANY)]);
    let key = Key::new(&first[0]);
    let mut sequence = kv.match_prefix(0, key);
    let grow = time(MANY, || {
        for len in (1..=MANY).map(TokenCount) {
            kv.reserve(&mut sequence, len).expect("the pool holds the chain");
            kv.commit(&mut sequence, key, len).expect("it was reserved");
        }
    });
    kv.release(sequence).expect("it is this manager's");
    vec![
        ("chain of 100,000 nodes: add one", grow),
        ("  hit all", serve_all(&mut kv, &first, MANY - 1)),
        ("  evict all", serve_all(&mut kv, &second, 0)),
    ]
}

fn main() {
    println!("{:36}{:>12}{:>12}", "µs for one operation", "lru", "adaptive");
    for shape in [short_prompts, long_prompt, wide, deep] {
        let [lru, adaptive] = [Eviction::Lru, Eviction::Adaptive].map(|eviction| {
            let best =
                |a: Timings, b: Timings| a.into_iter().zip(b).map(|(a, b)| a.min(b)).collect();
            (0..5).map(|_| shape(eviction)).reduce(best).unwrap_or_default()
        });
        for ((name, lru), (_, adaptive)) in lru.into_iter().zip(adaptive) {
            let [lru, adaptive] = [lru, adaptive].map(|time| time.as_secs_f64() * 1e6);
            println!("{name:36}{lru:12.2}{adaptive:12.2}");
        }
    }
}
