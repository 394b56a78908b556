//! The invariant checker over an engine's own block manager, which has a leak in its abort path.

use std::collections::BTreeMap;

use batchloom_invariants::{
    CheckConfig, Checker, Holdings, Ledger, Owner, PoolFigures, PoolKind, StepFigures, Violation,
};

const BLOCKS: u32 = 16;

#[derive(Default)]
struct BlockManager {
    free: Vec<u32>,
    tables: BTreeMap<u64, Vec<u32>>,
    last_holder: BTreeMap<u32, u64>,
}

impl BlockManager {
    fn grow(&mut self, request: u64) {
        if let Some(block) = self.free.pop() {
            self.tables.entry(request).or_default().push(block);
            self.last_holder.insert(block, request);
        }
    }

    fn finish(&mut self, request: u64) {
        self.free.extend(self.tables.remove(&request).unwrap_or_default());
    }

    /// The fault: it drops the partly filled block instead of freeing it.
    fn abort(&mut self, request: u64) {
        self.tables.get_mut(&request).and_then(Vec::pop);
        self.finish(request);
    }

    fn figures(&self) -> PoolFigures {
        PoolFigures {
            available: self.free.len() as u32,
            uncached: self.tables.values().map(|table| table.len() as u32).sum(),
            ..PoolFigures::new(PoolKind::Full, BLOCKS)
        }
    }
}

/// All that the checker needs: counts, and slices of ids.
impl Holdings for BlockManager {
    fn list(&self, ledger: &mut dyn Ledger) {
        ledger.pool(&self.figures());
        ledger.free(PoolKind::Full, &self.free);
        for (&request, table) in &self.tables {
            ledger.owned(PoolKind::Full, Owner::Request(request), table);
        }
    }

    /// Optional. With it, the report of a lost block names a request.
    fn last_owner(&self, _: PoolKind, block: u32) -> Option<Owner> {
        self.last_holder.get(&block).copied().map(Owner::Request)
    }
}

/// Each step starts a request of two blocks, and ends the one from three steps before.
fn serve(aborted: Option<u64>) -> Result<(), Box<Violation>> {
    let mut blocks = BlockManager { free: (1..=BLOCKS).collect(), ..BlockManager::default() };
    let mut checker = Checker::new(CheckConfig::default());
    for step in 0..20 {
        blocks.grow(step);
        blocks.grow(step);
        match step.checked_sub(3) {
            Some(request) if Some(request) == aborted => blocks.abort(request),
            Some(request) => blocks.finish(request),
            None => {}
        }
        let mut figures = StepFigures { step, ..StepFigures::default() };
        figures.running = blocks.tables.len() as u32;
        figures.pools.push(blocks.figures());
        checker.step(&figures, &blocks)?;
    }
    Ok(())
}

fn main() {
    for aborted in [None, Some(2)] {
        match serve(aborted) {
            Ok(()) => println!("every block is accounted for"),
            Err(violation) => println!("{violation}"),
        }
    }
}

#[test]
fn the_leak_is_reported_on_its_step_with_its_block_and_request() {
    assert!(serve(None).is_ok());
    let violation = serve(Some(2)).unwrap_err();
    let finding = &violation.findings[0];
    assert_eq!((violation.step, finding.kind), (5, batchloom_invariants::FaultKind::Lost));
    assert_eq!((&finding.ids, &finding.owners), (&vec![11], &vec![Owner::Request(2)]));
}
