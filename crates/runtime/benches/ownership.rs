//! Times the page table audit, one JSON line for each state and path.
//!
//! By default only the CPU twin runs. `--cuda` adds the kernel, and `--once` takes one sample of
//! everything. `kernels/bundle/ownership_torch.py` times the same states in PyTorch.
#![expect(unsafe_code, reason = "the graph is captured as an engine would capture it")]

mod timing;

use batchloom_invariants::{Holdings, Ledger, Owner, PoolFigures, PoolKind, RowUse};
use batchloom_runtime::{
    cuda::{Device, DeviceAuditor, DeviceTable},
    ownership::{Auditor, Claims},
};

use crate::timing::{Result, has_flag, median_us, print, time_graph};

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

fn time_twin(state: &State, claims: &mut Claims, samples: usize) -> Result {
    let gather = median_us(samples, || {
        claims.gather(POOL, state);
        Ok(())
    });
    print(state.name, "cpu", "gather", gather?);
    let mut auditor = Auditor::default();
    let check = median_us(samples, || {
        assert!(auditor.check(claims, |row| &state.rows[row as usize]).is_clean());
        Ok(())
    });
    print(state.name, "cpu", "twin", check?);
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
    print(state.name, device.name(), "upload, kernels and wait", round_trip?);

    // SAFETY: the graph is dropped before the auditor and the table.
    time_graph(state.name, &device, samples, || Ok(unsafe { auditor.enqueue(&table) }?))?;
    auditor.watch()?;
    assert!(auditor.wait()?.is_some_and(|report| report.is_clean()));
    Ok(())
}

fn main() -> Result {
    let samples = if has_flag("--once") { 1 } else { 301 };
    let mut claims = Claims::default();
    for state in [
        State::new("1M tokens, page 1", 1 << 20, 1, 0),
        State::new("1M tokens, page 64", 1 << 14, 64, 0),
        State::new("4M tokens, page 64, cached", 1 << 16, 64, 50_000),
    ] {
        time_twin(&state, &mut claims, samples)?;
        if has_flag("--cuda") {
            time_kernel(&state, &claims, samples)?;
        }
    }
    Ok(())
}
