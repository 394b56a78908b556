//! CPU time to capture and store a step, and to gather and encode a request. One JSON line a case.
//!
//! Arguments choose cases by name.

use std::hint::black_box;

use batchloom_capturer::{Capturer, Config, Layout, hook, wire};
use cpu_time::ProcessTime;

const PAGE: usize = 64;

struct Case {
    name: &'static str,
    layout: Layout,
    pool: usize,
    batch: usize,
    request: usize,
    /// A step touches one slot per request, not runs of pages.
    decode: bool,
}

struct Rng(u64);

impl Rng {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % limit
    }

    /// `count` distinct numbers from `first..first + among`.
    fn pick(&mut self, first: usize, among: usize, count: usize) -> Vec<u32> {
        let mut all: Vec<u32> = (first as u32..).take(among).collect();
        (0..count).for_each(|at| all.swap(at, at + self.below(among - at)));
        all[..count].to_vec()
    }

    fn pages(&mut self, case: &Case, tokens: usize) -> Vec<u32> {
        self.pick(1, case.pool / PAGE, tokens.div_ceil(PAGE))
    }

    fn slots(&mut self, case: &Case) -> Vec<u32> {
        if case.decode {
            return self.pick(PAGE, case.pool, case.batch);
        }
        let slots = |page: u32| (page * PAGE as u32..).take(PAGE);
        self.pages(case, case.batch).into_iter().flat_map(slots).collect()
    }
}

/// The median over `inputs`, after a warm-up on the first.
fn median_us<T>(inputs: &[T], mut job: impl FnMut(&T)) -> f64 {
    let time = |input| {
        let start = ProcessTime::now();
        job(input);
        start.elapsed().as_secs_f64() * 1e6
    };
    let mut samples: Vec<f64> = inputs.iter().map(time).collect();
    samples[1..].sort_by(f64::total_cmp);
    (samples[samples.len() / 2] * 10.0).round() / 10.0
}

fn step(mut capturer: Option<&mut Capturer>, slots: &[u32], layers: &[Vec<i32>], k: usize) {
    let id = capturer.as_mut().map(|capturer| capturer.begin(slots).unwrap());
    for (layer, ids) in layers.iter().enumerate() {
        black_box(hook(capturer.as_deref_mut(), layer, ids, k));
    }
    if let Some((capturer, id)) = capturer.zip(id) {
        capturer.commit(id).unwrap();
    }
}

fn measure(case: &Case) {
    let (layout, k) = (&case.layout, case.layout.k());
    let mut rng = Rng(1);
    let config =
        Config::new(layout.clone(), (case.pool + PAGE) as u32, PAGE as u32, case.batch as u32);
    let footprint = config.footprint();
    let mut capturer = Capturer::new(config).unwrap().unwrap();
    let mut id = || rng.below(layout.limit() as usize) as i32;
    let layers: Vec<Vec<i32>> =
        (0..layout.layers()).map(|_| (0..case.batch * k).map(|_| id()).collect()).collect();

    // As in a server that has run for long: every slot has a row, and rows lie in no order.
    for _ in 0..2 {
        for slots in rng.pick(PAGE, case.pool, case.pool).chunks(case.batch) {
            step(Some(&mut capturer), slots, &layers, k);
        }
    }
    let repeats = if k > 100 { 6 } else { 22 };
    let batches: Vec<_> = (0..repeats).map(|_| rng.slots(case)).collect();
    let tables: Vec<_> = (0..repeats).map(|_| rng.pages(case, case.request)).collect();

    let store_us = median_us(&batches, |slots| step(Some(&mut capturer), slots, &layers, k));
    let off_us = median_us(&batches, |slots| step(black_box(None), slots, &layers, k));
    let narrowed = 1u32.to_le_bytes().repeat(case.batch * layout.row_bytes() / 4);
    let narrowed_us = median_us(&batches, |slots| {
        let id = capturer.begin(slots).unwrap();
        capturer.commit_narrowed(id, &narrowed).unwrap();
    });
    let mut gather = |pages: &Vec<u32>| {
        let mut request = capturer.open(0, case.request, 1).unwrap();
        capturer.collect(&mut request, pages, case.request).unwrap();
        request.finish(case.request + 1).unwrap()
    };
    let raw_us = median_us(&tables, |pages| drop(black_box(wire::encode_raw(&gather(pages)))));
    let npy_us = median_us(&tables, |pages| {
        drop(black_box(wire::encode_npy(&gather(pages), layout.dtype())))
    });
    let figures = serde_json::json!({
        "case": case.name,
        "capture_and_store_us": store_us,
        "capture_off_us": off_us,
        "store_narrowed_us": narrowed_us,
        "gather_and_encode_us": raw_us,
        "gather_and_encode_npy_us": npy_us,
        "stored_bytes_per_token":
            (footprint.ids_bytes + footprint.index_bytes) / (case.pool + PAGE) as u64,
    });
    println!("{figures}");
}

fn main() {
    let experts = |name, layers, k, experts, batch, decode| {
        let layout = Layout::routed_experts(layers, 0..layers, k, experts).unwrap();
        Case { name, layout, pool: 1 << 18, batch, request: 3072, decode }
    };
    let indexer = |name, limit| {
        let layout = Layout::indexer(61, 2048, limit).unwrap();
        Case { name, layout, pool: 2048, batch: 256, request: 512, decode: true }
    };
    let cases = [
        experts("experts-decode", 58, 8, 256, 256, true),
        experts("experts-prefill", 58, 8, 256, 8192, false),
        indexer("indexer-decode", 1 << 17),
        indexer("indexer-narrow", 1 << 15),
        experts("experts-small", 32, 2, 8, 8, true),
        experts("experts-wide", 64, 10, 512, 8192, false),
    ];
    let chosen: Vec<_> = std::env::args().skip(1).filter(|name| !name.starts_with('-')).collect();
    let wanted = |case: &&Case| chosen.is_empty() || chosen.iter().any(|name| name == case.name);
    cases.iter().filter(wanted).for_each(measure);
}
