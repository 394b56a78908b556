//! CPU time of the audit, the step check and the heartbeat.

use std::{hint::black_box, ops::Range};

use batchloom_invariants::{
    CheckConfig, Checker, Holdings, Ledger, Owner, PoolFigures, PoolKind, RowUse, StepFigures,
    watchdog::{Watchdog, WatchdogConfig},
};
use cpu_time::ThreadTime;

/// Median nanoseconds a call, over batches of `calls`.
fn time(calls: u32, mut work: impl FnMut()) -> f64 {
    let mut batch = || {
        let start = ThreadTime::now();
        (0..calls).for_each(|_| work());
        start.elapsed().as_secs_f64() * 1e9 / f64::from(calls)
    };
    let mut samples: [f64; 15] = std::array::from_fn(|_| batch());
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// A pool whose ids are dealt out in order: to cache nodes, to requests, then to the free list.
struct Engine {
    ids: Vec<u32>,
    /// The first few nodes are locked, each by the request of the same number.
    nodes: Vec<Range<usize>>,
    locked_nodes: usize,
    requests: Vec<Range<usize>>,
}

impl Engine {
    /// `run` ids in a row are consecutive, and the runs are shuffled.
    fn new(total: u32, run: usize, nodes: &[usize], requests: &[usize]) -> Self {
        let in_order: Vec<_> = (1..=total).collect();
        let mut runs: Vec<_> = in_order.chunks(run).collect();
        let mut state = 1u64;
        for at in (1..runs.len()).rev() {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            runs.swap(at, (state >> 33) as usize % (at + 1));
        }
        let mut dealt = 0;
        let mut deal = |&len: &usize| {
            dealt += len;
            dealt - len..dealt
        };
        Self {
            ids: runs.concat(),
            nodes: nodes.iter().map(&mut deal).collect(),
            locked_nodes: nodes.len().min(requests.len()),
            requests: requests.iter().map(&mut deal).collect(),
        }
    }
}

impl Holdings for Engine {
    fn list(&self, ledger: &mut dyn Ledger) {
        let count = |ranges: &[Range<usize>]| ranges.iter().map(|range| range.len() as u32).sum();
        let free = &self.ids[self.requests[self.requests.len() - 1].end..];
        let pool = PoolKind::Full;
        ledger.pool(&PoolFigures {
            available: free.len() as u32,
            protected: count(&self.nodes[..self.locked_nodes]),
            evictable: count(&self.nodes[self.locked_nodes..]),
            uncached: count(&self.requests),
            ..PoolFigures::new(pool, self.ids.len() as u32)
        });
        ledger.free(pool, free);
        for (at, node) in self.nodes.iter().enumerate() {
            ledger.cached(
                pool,
                at as u64,
                (at < self.locked_nodes).into(),
                &self.ids[node.clone()],
            );
        }
        for (at, pages) in self.requests.iter().enumerate() {
            let owner = Owner::Request(at as u64);
            if let Some(node) = self.nodes.get(at) {
                ledger.borrowed(pool, owner, &self.ids[node.clone()]);
            }
            ledger.owned(pool, owner, &self.ids[pages.clone()]);
            let row = RowUse { row: at as u32 + 1, committed: 2048, allocated: 2048, width: 4096 };
            ledger.row(owner, row);
        }
    }
}

fn audit(name: &str, engine: &Engine) {
    let mut checker = Checker::new(CheckConfig::default());
    let calls = (4 << 20) / engine.ids.len() as u32;
    let nanos = time(calls, || checker.audit(black_box(engine)).expect("the state is healthy"));
    println!("{:>10.1} us  audit, {name}", nanos / 1e3);
}

fn main() {
    for page_tokens in [1, 64] {
        let pages = |request: usize| (2048 + request * 997 % 2048).div_ceil(page_tokens);
        let requests: Vec<_> = (0..256).map(pages).collect();
        let engine = Engine::new((1 << 20) / page_tokens as u32, 1, &[], &requests);
        audit(&format!("256 requests on shuffled pages of {page_tokens}, 1M tokens"), &engine);
    }
    let nodes: Vec<_> = (0..500).map(|node| 8 + node * 37 % 240).collect();
    for run in [1000, 100, 8, 1] {
        let engine = Engine::new(1 << 16, run, &nodes, &[6; 32]);
        audit(&format!("65,536 pages in runs of {run}, 500 nodes, 32 requests"), &engine);
    }
    let engine = Engine::new(1 << 20, 1, &[3000; 256], &[64; 256]);
    audit("1M shuffled pages, three quarters of them locked", &engine);

    let free = |pool, total| PoolFigures { available: total, ..PoolFigures::new(pool, total) };
    let pools = [free(PoolKind::Full, 1 << 16), free(PoolKind::Rows, 256)].into_iter().collect();
    let figures = StepFigures { pools, ..StepFigures::default() };
    let mut checker =
        Checker::new(CheckConfig { audit_every: Some(u32::MAX), ..CheckConfig::default() });
    let (_watchdog, mut heartbeat) =
        Watchdog::new(WatchdogConfig::default()).expect("valid timeouts");
    let ids: Vec<u64> = (0..32).collect();
    let each_step =
        |name, work: &mut dyn FnMut()| println!("{:>10.1} ns  {name}", time(100_000, work));
    each_step("equations and ring, two pools", &mut || {
        checker.step(black_box(&figures), &engine).expect("the figures balance");
    });
    each_step("heartbeat, feed", &mut || heartbeat.feed());
    each_step("heartbeat, step with two pools", &mut || heartbeat.step(black_box(&figures)));
    each_step("heartbeat, new batch of 32", &mut || {
        heartbeat.set_batch(black_box(&ids).iter().copied())
    });
}
