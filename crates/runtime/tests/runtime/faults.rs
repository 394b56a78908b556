//! Faults planted in a busy runtime, which the default checks must catch and explain.

use std::time::Duration;

use batchloom_runtime::{
    invariants::{
        CheckConfig,
        FaultKind::{self, *},
        Mode, Owner, PoolKind, Violation,
    },
    pool_alloc::{Allocator, PoolId},
    prefix_cache::{Key, KvManager, Sequence},
    *,
};

use crate::rig::request;

const NOW: Duration = Duration::ZERO;
/// Two long requests on one cached prefix. Request 0 has ended, and left other pages cached.
const A: u64 = 1;
const B: u64 = 2;

/// A runtime whose worker notices nothing, so that only the checks can.
struct Busy {
    runtime: Runtime,
    batch: Batch,
}

impl Busy {
    fn new(settings: Settings) -> Self {
        let runtime =
            Runtime::new(&Settings { page_size: 4, capacity: Some(16 << 10), ..settings });
        let mut busy = Self { runtime: runtime.unwrap(), batch: Batch::default() };
        for (id, prompt, outputs) in [(0, 500..600, 1), (A, 0..130, 3000), (B, 0..131, 3000)] {
            busy.runtime.submit(request(id, prompt, outputs), NOW).unwrap();
        }
        assert!(busy.run(40).is_ok());
        busy
    }

    fn run(&mut self, steps: u32) -> Result<(), RuntimeError> {
        (0..steps).try_for_each(|_| {
            assert_eq!(self.runtime.plan(&mut self.batch, NOW)?, Plan::Step, "it must stay busy");
            let mut output = StepOutput::default();
            self.batch.entries().iter().for_each(|entry| output.push(&[entry.request.0 as u32]));
            self.runtime.commit(&output, NOW)
        })
    }

    fn plant<T>(
        &mut self,
        fault: impl FnOnce(&mut KvManager, &mut Sequence, &mut Sequence) -> T,
    ) -> T {
        let (kv, mut sequences) = self.runtime.corrupt();
        sequences.sort_by_key(|sequence| sequence.id());
        let [a, b] = &mut sequences[..] else { panic!("two requests run") };
        fault(kv, a, b)
    }

    fn violation(&mut self) -> Box<Violation> {
        match self.run(1000) {
            Err(RuntimeError::Violation(violation)) => violation,
            other => panic!("nothing was caught: {other:?}"),
        }
    }

    #[track_caller]
    fn finds(
        &mut self,
        kind: FaultKind,
        (pool, id): (PoolKind, u32),
        requests: &[u64],
    ) -> Vec<Owner> {
        let violation = self.violation();
        let is_it = |it: &&invariants::Finding| {
            (it.kind, it.pool) == (kind, pool)
                && it.ids.contains(&id)
                && requests.iter().all(|&request| it.owners.contains(&Owner::Request(request)))
        };
        let finding = violation.findings.iter().find(is_it);
        finding
            .unwrap_or_else(|| panic!("no {kind} of {id} with {requests:?} in {violation}"))
            .owners
            .clone()
    }
}

fn plain() -> Busy {
    Busy::new(Settings::default())
}

fn windowed() -> Busy {
    Busy::new(Settings { window: Some(2000), ..Settings::default() })
}

fn recurrent() -> Busy {
    Busy::new(Settings { state_slots: Some(12), ..Settings::default() })
}

fn full(page: u32) -> (PoolKind, u32) {
    (PoolKind::Full, page)
}

fn pages(sequence: &mut Sequence) -> &mut Vec<u32> {
    sequence.corrupt().0.full.corrupt()
}

fn allocator(kv: &mut KvManager) -> &mut dyn Allocator {
    kv.corrupt().0.full.corrupt()
}

fn take(allocator: &mut dyn Allocator) -> u32 {
    let mut ids = Vec::new();
    allocator.allocate(1, &mut ids);
    ids[0]
}

/// Frees `id` beneath many others, so that it is still free at the next audit.
fn bury(allocator: &mut dyn Allocator, id: u32) -> u32 {
    let mut ids = vec![id];
    allocator.allocate(200, &mut ids);
    allocator.free(&ids);
    id
}

fn is_cache_node(owner: &Owner) -> bool {
    matches!(owner, Owner::CacheNode(_))
}

#[test]
fn a_healthy_runtime_never_alarms() {
    for mut busy in [plain(), windowed(), recurrent()] {
        busy.run(2500).unwrap();
        assert!(busy.runtime.stats().audits > 10);
    }
}

#[test]
fn a_leak() {
    let mut busy = plain();
    let page = busy.plant(|_, a, _| pages(a).remove(0));
    busy.finds(Lost, full(page), &[A]);
}

#[test]
fn a_double_free() {
    let mut busy = plain();
    let page = busy.plant(|kv, a, _| {
        let page = pages(a).remove(0);
        allocator(kv).free(&[page]);
        bury(allocator(kv), page)
    });
    busy.finds(DoubleFree, full(page), &[A]);
}

#[test]
fn a_use_after_free() {
    let mut busy = plain();
    let page = busy.plant(|kv, a, _| bury(allocator(kv), pages(a)[0]));
    busy.finds(UseAfterFree, full(page), &[A]);
}

#[test]
fn a_page_freed_early_and_handed_out_again() {
    let mut busy = plain();
    let page = busy.plant(|kv, a, b| {
        allocator(kv).free(&pages(a)[..1]);
        pages(b).push(take(allocator(kv)));
        pages(a)[0]
    });
    busy.finds(TwoOwners, full(page), &[A, B]);
}

#[test]
fn a_row_entry_overwritten_and_then_both_pages_cached() {
    let mut busy = plain();
    let page = busy.plant(|kv, a, b| {
        pages(b)[1] = pages(a)[1];
        for sequence in [&mut *a, b] {
            let output = [sequence.id() as u32; 100];
            let tokens = Vec::from_iter((0..129 + sequence.id() as u32).chain(output));
            kv.commit(sequence, Key::new(&tokens), sequence.committed()).unwrap();
        }
        a.view().shared[33].0
    });
    let owners = busy.finds(TwoOwners, full(page), &[]);
    assert_eq!(owners.iter().filter(|owner| is_cache_node(owner)).count(), 2);
}

#[test]
fn a_row_entry_overwritten_and_then_both_pages_freed() {
    let mut busy = plain();
    let (lost, doubled) = busy.plant(|_, a, b| {
        a.set_inserts(false);
        b.set_inserts(false);
        (std::mem::replace(&mut pages(b)[0], pages(a)[0]), pages(a)[0])
    });
    busy.runtime.submit(request(3, 900..901, 3000), NOW).unwrap();
    busy.run(1).unwrap();
    [A, B].into_iter().for_each(|id| assert!(busy.runtime.abort(RequestId(id), NOW).unwrap()));
    let violation = busy.violation();
    // By then it may have been handed out again, once or twice.
    let is_doubled = |it: &invariants::Finding| {
        it.kind <= TwoOwners && it.ids == [doubled] && !it.owners.is_empty()
    };
    assert!(violation.findings.iter().any(is_doubled), "{violation}");
    busy.finds(Lost, full(lost), &[B]);
}

#[test]
fn a_leak_cancelled_by_a_double_count() {
    let mut busy = plain();
    let (lost, doubled) =
        busy.plant(|_, a, b| (std::mem::replace(&mut pages(b)[0], pages(a)[0]), pages(a)[0]));
    busy.finds(TwoOwners, full(doubled), &[A, B]);
    busy.finds(Lost, full(lost), &[B]);
}

#[test]
fn a_leak_cancelled_by_a_double_free() {
    let mut busy = plain();
    let (lost, doubled) = busy.plant(|kv, a, b| {
        let doubled = pages(b).remove(0);
        pages(b).push(take(allocator(kv)));
        let lost = std::mem::replace(&mut pages(a)[0], take(allocator(kv)));
        let mut ids = vec![doubled, doubled];
        allocator(kv).allocate(200, &mut ids);
        allocator(kv).free(&ids);
        (lost, doubled)
    });
    busy.finds(DoubleFree, full(doubled), &[B]);
    busy.finds(Lost, full(lost), &[A]);
}

#[test]
fn an_out_of_range_page_in_a_row() {
    let mut busy = plain();
    busy.plant(|_, a, _| pages(a)[0] = 1 << 31);
    busy.finds(OutOfRange, full(1 << 31), &[A]);
}

#[test]
fn page_0_freed_and_handed_out() {
    let mut busy = plain();
    busy.plant(|kv, _, b| {
        allocator(kv).free(&[0]);
        pages(b).push(take(allocator(kv)));
    });
    busy.finds(ReservedZero, full(0), &[B]);
}

#[test]
fn page_0_in_place_of_a_real_page() {
    let mut busy = plain();
    let page = busy.plant(|_, a, _| std::mem::take(&mut pages(a)[0]));
    busy.finds(ReservedZero, full(0), &[A]);
    busy.finds(Lost, full(page), &[A]);
}

#[test]
fn a_cached_page_that_is_also_freed() {
    let mut busy = plain();
    let page = busy.plant(|kv, a, _| bury(allocator(kv), a.view().shared[0].0));
    assert!(busy.finds(UseAfterFree, full(page), &[A, B]).iter().any(is_cache_node));
}

#[test]
fn an_eviction_that_frees_the_wrong_page() {
    let mut busy = plain();
    let (evicted, freed) = busy.plant(|kv, a, _| {
        let (pools, cache) = kv.corrupt();
        cache.evict(PoolId::Full, 1, pools);
        (take(allocator(kv)), bury(allocator(kv), a.view().shared[0].0))
    });
    assert!(busy.finds(UseAfterFree, full(freed), &[A, B]).iter().any(is_cache_node));
    busy.finds(Lost, full(evicted), &[0]);
}

#[test]
fn a_window_page_freed_while_in_use() {
    let mut busy = windowed();
    let page =
        busy.plant(|kv, a, _| bury(kv.corrupt().0.window.corrupt(), a.window_view().private[0].0));
    busy.finds(UseAfterFree, (PoolKind::Window, page), &[A]);
}

#[test]
fn the_wrong_requests_window_page_freed() {
    let mut busy = windowed();
    let (kept, freed) = busy.plant(|kv, a, b| {
        let window = kv.corrupt().0.window.corrupt();
        let kept = std::mem::replace(&mut a.corrupt().0.window.corrupt()[0], take(window));
        (kept, bury(window, b.window_view().private[0].0))
    });
    busy.finds(UseAfterFree, (PoolKind::Window, freed), &[B]);
    busy.finds(Lost, (PoolKind::Window, kept), &[A]);
}

#[test]
fn a_state_slot_with_two_owners() {
    let mut busy = recurrent();
    let slot = busy.plant(|_, a, b| {
        b.corrupt().0.states.corrupt()[0] = a.state().unwrap().0;
        a.state().unwrap().0
    });
    busy.finds(TwoOwners, (PoolKind::State, slot), &[A, B]);
}

#[test]
fn a_leaked_state_slot() {
    let mut busy = recurrent();
    let slot = busy.plant(|_, a, _| a.corrupt().0.states.corrupt().remove(0));
    busy.finds(Lost, (PoolKind::State, slot), &[A]);
    assert!(busy.violation().findings.iter().all(|finding| finding.pool == PoolKind::State));
}

#[test]
fn half_the_pool_leaked_under_context_parallelism() {
    let mut busy = Busy::new(Settings { dcp: 2, ..Settings::default() });
    let lowest = busy.plant(|kv, a, _| {
        let mut lost = vec![pages(a).remove(0)];
        allocator(kv).allocate(2047, &mut lost);
        lost.into_iter().min().unwrap()
    });
    busy.finds(Lost, full(lowest), &[A]);
    let lost = busy.violation().findings.into_iter().filter(|finding| finding.kind == Lost);
    assert_eq!(lost.map(|finding| finding.count).sum::<u64>(), 2048);
}

#[test]
fn a_lock_that_is_never_released() {
    let mut busy = plain();
    let page = busy.plant(|kv, _, _| {
        kv.match_prefix(9, Key::new(&Vec::from_iter(500..505))).view().shared[0].0
    });
    assert!(busy.finds(LeakedLock, full(page), &[]).iter().any(is_cache_node));
}

#[test]
fn a_protected_counter_that_drifts() {
    let mut busy = plain();
    busy.plant(|kv, _, _| kv.corrupt().1.corrupt_totals().unwrap().protected[PoolId::Full] += 1);
    let violation = busy.violation();
    let is_it =
        |it: &invariants::Finding| it.kind == CounterDrift && it.detail.contains("protected");
    assert!(violation.findings.iter().any(is_it), "{violation}");
}

#[test]
fn a_leaked_row() {
    let mut busy = plain();
    let row = busy.plant(|_, a, _| a.corrupt().0.rows.corrupt().remove(0));
    busy.runtime.abort(RequestId(A), NOW).unwrap();
    busy.finds(Lost, (PoolKind::Rows, row), &[A]);
}

#[test]
fn a_slab_that_is_freed_while_it_backs_a_page() {
    let mut busy = Busy::new(Settings { window: Some(2000), unified: true, ..Settings::default() });
    let slab = busy.plant(|kv, a, _| {
        let (slabs, mut backing) = (kv.pools().slabs.as_ref().unwrap(), Vec::new());
        slabs.append_backing(PoolId::Full, &pages(a)[..1], &mut backing);
        slabs.corrupt(|free| bury(free, backing[0]))
    });
    busy.finds(UseAfterFree, (PoolKind::Slabs, slab), &[A]);
}

#[test]
fn warn_mode_counts_and_serves_on() {
    let mut busy = Busy::new(Settings {
        checks: CheckConfig { mode: Mode::Warn, ..<_>::default() },
        ..<_>::default()
    });
    busy.plant(|kv, _, _| take(allocator(kv)));
    busy.run(10).unwrap();
    assert_eq!(busy.runtime.stats().violations, 10);
}

#[test]
fn a_request_ends_instead_of_hanging_once_too_much_has_leaked() {
    let mut busy = Busy::new(Settings {
        checks: CheckConfig { mode: Mode::Warn, ..<_>::default() },
        ..<_>::default()
    });
    busy.plant(|kv, _, _| {
        let free = allocator(kv).available();
        allocator(kv).allocate(free, &mut Vec::new());
    });
    while busy.runtime.plan(&mut busy.batch, NOW).unwrap() == Plan::Step {
        let mut output = StepOutput::default();
        busy.batch.entries().iter().for_each(|it| output.push(&[7][..it.samples().into()]));
        busy.runtime.commit(&output, NOW).unwrap();
    }
    let ends = std::iter::from_fn(|| busy.runtime.take_completion()).map(|it| it.finish);
    assert_eq!(
        ends.collect::<Vec<_>>(),
        [Finish::Length, Finish::OutOfMemory, Finish::OutOfMemory]
    );
}
