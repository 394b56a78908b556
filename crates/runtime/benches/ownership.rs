//! Times the page table audit, one JSON line for each state and path.
//!
//! By default only the CPU twin runs. `--cuda` adds the kernel, and `--once` takes one sample of
//! everything. `kernels/bundle/ownership_torch.py` times the same states in PyTorch.
#![expect(unsafe_code, reason = "the graph is captured as an engine would capture it")]

use std::{env, error::Error, time::Instant};

use batchloom_invariants::{Holdings, Ledger, Owner, PoolFigures, PoolKind, RowUse};
use batchloom_runtime::{
    cuda::{Device, DeviceAuditor, DeviceTable},
    ownership::{Auditor, Claims},
};
use cudarc::driver::{CudaContext, sys};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const POOL: PoolKind = PoolKind::Full;

/// Requests of 2,048 to 4,095 tokens on scattered pages.
struct State {
    name: &'static str,
    total: u32,
    free: Vec<u32>,
    cached: Vec<u32>,
    /// Each row starts with this many cached pages.
    shared: usize,
    rows: Vec<Vec<u32>>,
}

impl State {
    fn new(name: &'static str, total: u32, page_tokens: usize, cached: usize) -> Self {
        let mut free: Vec<u32> = (1..=total).collect();
        free.sort_by_key(|page| {
            let spread = page.wrapping_mul(0x9E37_79B1);
            (spread ^ (spread >> 15)).wrapping_mul(0x85EB_CA6B)
        });
        let mut take = |count: usize| free.split_off(free.len() - count);
        let cached = take(cached);
        let shared = cached.len().min(1024 / page_tokens);
        let row = |request: usize| {
            let pages = (2048 + request * 997 % 2048).div_ceil(page_tokens);
            [&cached[..shared], &take(pages - shared)].concat()
        };
        let rows = (0..256).map(row).collect();
        Self { name, total, free, cached, shared, rows }
    }
}

impl Holdings for State {
    fn list(&self, ledger: &mut dyn Ledger) {
        ledger.pool(&PoolFigures::new(POOL, self.total));
        ledger.free(POOL, &self.free);
        (0..).zip(self.cached.chunks(32)).for_each(|(node, ids)| ledger.cached(POOL, node, 0, ids));
        for (row, pages) in (0..).zip(&self.rows) {
            let owner = Owner::Request(row.into());
            ledger.row(owner, RowUse { row, committed: 0, allocated: 0, width: 0 });
            ledger.borrowed(POOL, owner, &pages[..self.shared]);
            ledger.owned(POOL, owner, &pages[self.shared..]);
        }
    }
}

/// The median is of many short samples, so the ones that other programs interrupt do not count.
fn median_us(samples: usize, mut job: impl FnMut() -> Result) -> Result<f64> {
    job()?;
    let mut times = Vec::new();
    for _ in 0..samples {
        let start = Instant::now();
        job()?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[samples / 2])
}

fn print(state: &State, device: &str, path: &str, us: f64) {
    let name = state.name;
    println!(r#"{{"state":"{name}","device":"{device}","path":"{path}","us":{us:.1}}}"#);
}

fn time_twin(state: &State, claims: &mut Claims, samples: usize) -> Result {
    let gather = median_us(samples, || {
        claims.gather(POOL, state);
        Ok(())
    });
    print(state, "cpu", "gather", gather?);
    let mut auditor = Auditor::default();
    let check = median_us(samples, || {
        assert!(auditor.check(claims, |row| &state.rows[row as usize]).is_clean());
        Ok(())
    });
    print(state, "cpu", "twin", check?);
    Ok(())
}

fn time_kernel(state: &State, claims: &Claims, samples: usize) -> Result {
    let device = Device::open()?;
    let mut table = DeviceTable::new(&device, state.rows.len() as u32, 4096)?;
    table.apply(claims.deltas())?;
    let mut auditor = DeviceAuditor::new(&device)?;
    let round_trip = median_us(samples, || {
        auditor.start(claims, &table)?;
        assert!(auditor.wait()?.is_some_and(|report| report.is_clean()));
        Ok(())
    });
    print(state, device.name(), "upload, kernels and wait", round_trip?);

    let context = CudaContext::new(0)?;
    // SAFETY: there is one stream, which `device` keeps alive.
    let stream = unsafe {
        context.disable_event_tracking();
        context.wrap_borrowed_stream(device.raw_stream().cast())
    };
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    // SAFETY: the graph is dropped before the auditor and the table.
    unsafe { auditor.enqueue(&table) }?;
    let graph = stream.end_capture(sys::CUgraphInstantiate_flags_enum(0))?.ok_or("no graph")?;

    // Writing several times the size of L2 leaves nothing of the audit's data in it.
    let mut ballast = stream.alloc_zeros::<u8>(256 << 20)?;
    let burst = samples.min(20);
    let mut per_launch = |flush: bool, audit: bool| {
        let us = median_us(samples.div_ceil(burst), || {
            for _ in 0..burst {
                flush.then(|| stream.memset_zeros(&mut ballast)).transpose()?;
                audit.then(|| graph.launch()).transpose()?;
            }
            Ok(stream.synchronize()?)
        });
        us.map(|us| us / burst as f64)
    };
    print(state, device.name(), "graph, warm", per_launch(false, true)?);
    print(state, device.name(), "graph, cold", per_launch(true, true)? - per_launch(true, false)?);
    auditor.watch()?;
    assert!(auditor.wait()?.is_some_and(|report| report.is_clean()));
    Ok(())
}

fn main() -> Result {
    let has = |flag: &str| env::args().any(|arg| arg == flag);
    let samples = if has("--once") { 1 } else { 301 };
    let mut claims = Claims::default();
    for state in [
        State::new("1M tokens, page 1", 1 << 20, 1, 0),
        State::new("1M tokens, page 64", 1 << 14, 64, 0),
        State::new("4M tokens, page 64, cached", 1 << 16, 64, 50_000),
    ] {
        time_twin(&state, &mut claims, samples)?;
        if has("--cuda") {
            time_kernel(&state, &claims, samples)?;
        }
    }
    Ok(())
}
