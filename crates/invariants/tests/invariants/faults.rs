//! One planted fault a test. The numbered ones are those that other engines' checkers miss.

use batchloom_invariants::{
    CheckConfig, Checker,
    FaultKind::*,
    Holdings, Ledger,
    Owner::{self, CacheNode, Session},
    PoolFigures,
    PoolKind::{self, *},
    RowUse,
};

use crate::engine::{Engine, GONE, ONE, Role, TWO};

fn planted(pool: PoolKind, fault: impl FnOnce(&mut Engine)) -> Engine {
    let mut engine = Engine::busy(pool);
    assert_eq!(engine.findings(), []);
    fault(&mut engine);
    engine.figures = engine.recount();
    engine
}

fn row(row: u32) -> RowUse {
    RowUse { row, committed: 7, allocated: 8, width: 8 }
}

#[test]
fn blind_spot_1_no_mismatch_is_waived() {
    let engine = Engine::new(Full, 1000, vec![(Role::Free, (1..=500).collect())]);
    assert_eq!(
        engine.findings()[0].to_string(),
        "lost in the full pool: pages 501, 502, 503, 504, 505, 506, 507, 508 and 492 more \
         (request 99): dropped by the last holder, and never freed"
    );
}

#[test]
fn blind_spot_2_a_row_may_hold_any_number_of_tokens_a_page() {
    let wide = RowUse { row: 1, committed: 2000, allocated: 2048, width: 4096 };
    assert_eq!(planted(Full, |engine| engine.rows.push((ONE, wide))).findings(), []);
}

#[test]
fn blind_spot_3_a_double_free_is_found_with_no_owner_and_at_idle() {
    let engine = Engine::new(Full, 3, vec![(Role::Free, vec![1, 2, 2])]);
    engine.reports(DoubleFree, &[2], &[GONE]);
    let violation =
        Checker::new(CheckConfig::default()).idle(&engine.at_step(1), &engine).unwrap_err();
    assert_eq!(violation.findings[0].kind, DoubleFree);
}

#[test]
fn blind_spots_4_and_5_use_after_free_is_found_for_every_owner_in_every_pool() {
    for pool in PoolKind::ALL {
        for (owner, id) in [(ONE, 3), (TWO, 6), (Session(5), 9)] {
            let engine = planted(pool, |engine| engine.ids(Role::Free)[0] = id);
            engine.reports(UseAfterFree, &[id], &[owner]);
        }
    }
}

#[test]
fn blind_spot_6_sharing_needs_a_locked_cache_node() {
    planted(Full, |engine| engine.ids(Role::Owned(TWO))[0] = 3).reports(
        TwoOwners,
        &[3],
        &[ONE, TWO],
    );
    planted(Full, |engine| engine.ids(Role::Borrowed(TWO)).push(3)).reports(
        TwoOwners,
        &[3],
        &[ONE, TWO],
    );
    planted(Full, |engine| engine.ids(Role::Borrowed(TWO)).push(7)).reports(
        MissingLock,
        &[7],
        &[CacheNode(8), TWO],
    );
}

#[test]
fn blind_spot_7_a_lost_page_and_a_doubled_page_do_not_cancel() {
    let engine = planted(Full, |engine| engine.ids(Role::Free)[0] = 10);
    assert!(engine.figures.balanced());
    engine.reports(DoubleFree, &[10], &[GONE]);
    engine.reports(Lost, &[12], &[GONE]);
}

#[test]
fn blind_spot_8_ids_are_checked_against_the_range() {
    for (id, kind) in [(0, ReservedZero), (13, OutOfRange), (u32::MAX, OutOfRange)] {
        planted(Full, |engine| engine.ids(Role::Free)[0] = id).reports(kind, &[id], &[]);
        planted(Full, |engine| engine.ids(Role::Owned(ONE))[0] = id).reports(kind, &[id], &[ONE]);
        planted(Full, |engine| engine.ids(Role::Borrowed(ONE)).push(id)).reports(
            kind,
            &[id],
            &[ONE],
        );
    }
}

#[test]
fn blind_spot_9_the_tree_is_an_owner() {
    planted(Full, |engine| engine.ids(Role::Free)[0] = 8).reports(
        UseAfterFree,
        &[8],
        &[CacheNode(8)],
    );
}

#[test]
fn blind_spot_10_the_cache_judges_its_own_tree() {
    let engine = planted(State, |engine| engine.broken = Some("its parent does not list it"));
    engine.reports(BrokenTree, &[], &[CacheNode(7)]);
    assert_eq!(engine.findings()[0].detail, "its parent does not list it");
}

#[test]
fn a_pin_accounts_for_a_lock_and_is_named_when_it_has_none() {
    let with_pin = |locks| {
        let node = (Role::Cached { node: 1, locks }, vec![1]);
        Engine::new(Full, 1, vec![node, (Role::Borrowed(Owner::Pin(4)), vec![1])])
    };
    assert_eq!(with_pin(1).findings(), []);
    with_pin(0).reports(MissingLock, &[1], &[CacheNode(1), Owner::Pin(4)]);
}

#[test]
fn blind_spot_11_a_leaked_lock_is_found_although_it_balances() {
    let engine = planted(Full, |engine| engine.ids(Role::Borrowed(TWO)).clear());
    assert!(engine.figures.balanced());
    engine.reports(LeakedLock, &[1, 2], &[CacheNode(7), ONE]);
}

#[test]
fn blind_spots_12_and_13_a_leak_while_busy_is_named_in_its_pools_unit_and_spares_sessions() {
    for (pool, named) in [
        (Window, "window pool: page 4 "),
        (State, "state pool: slot 4 "),
        (Rows, "rows pool: row 4 "),
    ] {
        let findings = planted(pool, |engine| engine.ids(Role::Owned(ONE)).truncate(1)).findings();
        assert_eq!(findings.iter().map(|found| found.kind).collect::<Vec<_>>(), [Lost, Equation]);
        assert!(findings[0].to_string().contains(named), "{}", findings[0]);
    }
}

#[test]
fn blind_spot_14_the_equation_prints_what_was_compared() {
    let findings = planted(Rows, |engine| engine.ids(Role::Free).clear()).findings();
    assert_eq!(
        findings[1].to_string(),
        "pool equation in the rows pool: available 0 + evictable 2 + protected 2 + session_held 1 \
         + uncached 4 + deferred 0 = 9, but the total is 12"
    );
}

#[test]
fn blind_spot_15_a_total_that_shrinks_with_a_leak_does_not_hide_it() {
    let mut engine = planted(State, |engine| engine.ids(Role::Owned(ONE)).truncate(1));
    engine.figures.total -= 1;
    assert!(engine.figures.balanced());
    engine.reports(Lost, &[4], &[GONE]);
}

#[test]
fn blind_spot_18_a_failure_is_an_error_value_in_every_build() {
    let engine = planted(Full, |engine| engine.ids(Role::Free)[0] = 3);
    let violation =
        Checker::new(CheckConfig::default()).step(&engine.at_step(41), &engine).unwrap_err();
    let error: Box<dyn std::error::Error> = violation;
    assert_eq!(
        error.to_string(),
        "invariant violated at step 41:
  use after free in the full pool: page 3 (request 1): on the free list while in use
  lost in the full pool: page 12 (request 99): dropped by the last holder, and never freed
last steps:
  step 41: running 0, waiting 0, batch requests 0, batch tokens 0; \
full: total 12, available 3, evictable 2, protected 2, session_held 1, uncached 4"
    );
}

#[test]
fn f28_a_queued_request_may_hold_a_slot_at_idle_but_nobody_may_not() {
    let mut engine =
        Engine::new(State, 2, vec![(Role::Free, vec![2]), (Role::Owned(ONE), vec![1])]);
    let mut checker = Checker::new(CheckConfig::default());
    assert_eq!(checker.idle(&engine.at_step(0), &engine), Ok(()));
    engine.lists.pop();
    let findings = checker.idle(&engine.at_step(0), &engine).unwrap_err().findings;
    assert_eq!(findings[1].detail, "uncached is 1, but a recount gives 0");
}

#[test]
fn counters_that_drift_in_step_with_each_other_are_found() {
    let healthy = Engine::busy(Full);
    let mut engine = healthy.clone();
    engine.figures.protected += 1;
    engine.figures.evictable -= 1;
    engine.reports(CounterDrift, &[1, 2], &[CacheNode(7)]);
    engine.reports(CounterDrift, &[7, 8], &[CacheNode(8)]);
    // The same drift, in the step's figures alone.
    let violation =
        Checker::new(CheckConfig::default()).step(&engine.at_step(1), &healthy).unwrap_err();
    assert_eq!(violation.findings, engine.findings());
}

#[test]
fn a_row_in_use_is_held_in_range_and_used_once() {
    let using = |id| planted(Rows, |engine| engine.rows.extend([(ONE, row(3)), (TWO, row(id))]));
    assert_eq!(using(5).findings(), []);
    using(3).reports(TwoOwners, &[3], &[ONE, TWO]);
    using(10).reports(UseAfterFree, &[10], &[TWO]);
    using(13).reports(OutOfRange, &[13], &[TWO]);
    using(0).reports(ReservedZero, &[0], &[TWO]);
}

#[test]
fn lengths_must_be_in_order() {
    for lengths in [RowUse { committed: 9, ..row(2) }, RowUse { allocated: 9, ..row(2) }] {
        planted(Full, |engine| engine.rows.push((ONE, lengths))).reports(Lengths, &[2], &[ONE]);
    }
}

#[test]
fn lock_counts_do_not_wrap() {
    let with = |locks, readers: u64, id| {
        let nodes = [
            (Role::Cached { node: 1, locks }, vec![1]),
            (Role::Cached { node: 2, locks: 0 }, vec![2]),
        ];
        let readers = (0..readers).map(|reader| (Role::Borrowed(Owner::Request(reader)), vec![id]));
        let findings = Engine::new(Full, 2, nodes.into_iter().chain(readers).collect()).findings();
        findings.iter().map(|found| found.kind).collect::<Vec<_>>()
    };
    assert_eq!(with(1 << 16, 1 << 16, 1), []);
    assert_eq!(with(0, 1 << 16, 1), [MissingLock]);
    assert_eq!(with(1 << 16, 1 << 16, 2), [MissingLock, LeakedLock]);
}

#[test]
fn a_corrupt_total_is_reported_without_a_huge_allocation() {
    let mut engine = Engine::busy(Full);
    engine.figures.total = u32::MAX;
    let allocated = allocation_counter::measure(|| {
        let lost = engine.findings().into_iter().filter(|found| found.kind == Lost);
        assert_eq!(lost.map(|found| found.count).sum::<u64>(), u64::from(u32::MAX) - 12);
    });
    assert!(allocated.bytes_max < 1 << 20);
}

#[test]
fn faults_of_many_owners_are_all_counted_in_a_few_findings() {
    let owners = (1..=100).map(|id| (Role::Owned(Owner::Request(id.into())), vec![id]));
    let engine =
        Engine::new(Full, 100, owners.chain([(Role::Free, (1..=100).collect())]).collect());
    let counts = engine.findings().into_iter().filter(|found| found.kind == UseAfterFree);
    assert_eq!(counts.map(|found| found.count).collect::<Vec<_>>(), [1, 1, 1, 1, 1, 1, 1, 1, 92]);
}

#[test]
fn ids_of_an_undeclared_pool_are_out_of_range() {
    struct Forgetful;
    impl Holdings for Forgetful {
        fn list(&self, ledger: &mut dyn Ledger) {
            ledger.pool(&PoolFigures::new(Full, 0));
            ledger.owned(Window, ONE, &[1]);
        }
    }
    let violation = Checker::new(CheckConfig::default()).audit(&Forgetful).unwrap_err();
    assert_eq!((violation.findings[0].kind, violation.findings[0].pool), (OutOfRange, Window));
}
