//! When checks run, and what follows from a failure.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use batchloom_invariants::{
    CheckConfig, Checked, Checker, Counters, FaultKind, Finding, Mode, PoolFigures, PoolKind,
};
use tracing::Level;

use crate::engine::{Engine, Role};

fn unused(pool: PoolKind, total: u32) -> Engine {
    Engine::new(pool, total, vec![(Role::Free, (1..=total).collect())])
}

fn leaking(pool: PoolKind, total: u32) -> Engine {
    Engine::new(pool, total, vec![(Role::Free, (2..=total).collect())])
}

#[test]
fn audits_are_at_most_1000_steps_apart_and_closer_on_small_pools() {
    for (total, audit_every, apart) in
        [(16, None, 1), (6400, None, 100), (100_000, None, 1000), (16, Some(7), 7)]
    {
        let engine = unused(PoolKind::Full, total);
        let mut checker = Checker::new(CheckConfig { audit_every, ..CheckConfig::default() });
        for step in 1..=2000 {
            let audited = checker.step(&engine.at_step(step), &engine).unwrap() == Checked::Audited;
            assert_eq!(audited, step % apart == 0);
        }
        assert_eq!(u64::from(engine.times_listed.get()), 2000 / apart);
    }
}

#[test]
fn a_broken_equation_is_explained_at_once_with_the_last_1000_steps() {
    let (healthy, broken) = (unused(PoolKind::Full, 100_000), leaking(PoolKind::Full, 100_000));
    let mut checker = Checker::new(CheckConfig::default());
    for step in 1..=1233 {
        checker.step(&healthy.at_step(step), &healthy).unwrap();
    }
    checker.idle(&healthy.at_step(1233), &healthy).unwrap();
    let violation = checker.step(&broken.at_step(1234), &broken).unwrap_err();
    assert_eq!((violation.step, &*violation.findings[0].ids), (1234, &[1][..]));
    assert!(violation.recent.iter().map(|figures| figures.step).eq(235..=1234));
    assert_eq!(violation.to_string().lines().count(), 7);
}

#[test]
fn warn_mode_counts_every_failure_and_explains_a_lasting_leak_only_when_an_audit_is_due() {
    let mut checker = Checker::new(CheckConfig { mode: Mode::Warn, ..CheckConfig::default() });
    let engine = leaking(PoolKind::Full, 6400);
    let mut explained = Vec::new();
    for step in 1..=250 {
        checker.step(&engine.at_step(step), &engine).unwrap();
        explained
            .extend(checker.take_warning().map(|warning| (warning.step, warning.findings[0].kind)));
    }
    assert_eq!(explained, [1, 101, 201].map(|step| (step, FaultKind::Lost)));
    checker.audit(&leaking(PoolKind::Rows, 4)).unwrap();
    assert_eq!(
        checker.counters(),
        Counters { audits: 4, row_violations: 1, other_violations: 250 }
    );
}

#[test]
fn warn_mode_logs_one_violation_in_a_thousand() {
    static LOGGED: AtomicUsize = AtomicUsize::new(0);
    let writer = || {
        LOGGED.fetch_add(1, Relaxed);
        std::io::sink()
    };
    let log = tracing_subscriber::fmt().with_max_level(Level::WARN).with_writer(writer).finish();
    let config = || CheckConfig { mode: Mode::Warn, ..CheckConfig::default() };
    let engine = leaking(PoolKind::Full, 4);
    // If another test were the first to log, after `set_default`, it would mute the call for all.
    Checker::new(config()).audit(&engine).unwrap();
    let (_logging, mut checker) = (tracing::subscriber::set_default(log), Checker::new(config()));
    for violations in 1..=1002usize {
        checker.audit(&engine).unwrap();
        assert_eq!(LOGGED.load(Relaxed), violations.div_ceil(1000));
    }
}

#[test]
fn an_interval_of_zero_checks_nothing_unless_asked() {
    let mut checker = Checker::new(CheckConfig { audit_every: Some(0), ..CheckConfig::default() });
    let engine = leaking(PoolKind::Full, 4);
    assert_eq!(checker.step(&engine.at_step(1), &engine), Ok(Checked::Equations));
    assert_eq!(checker.idle(&engine.at_step(1), &engine), Ok(()));
    assert!(checker.audit(&engine).is_err());
}

#[test]
fn findings_from_elsewhere_follow_the_mode() {
    let (kind, pool) = (FaultKind::TableMismatch, PoolKind::Full);
    let finding =
        Finding { kind, pool, ids: vec![3], count: 1, owners: Vec::new(), detail: String::new() };
    for mode in [Mode::Strict, Mode::Warn] {
        let mut checker = Checker::new(CheckConfig { mode, ..CheckConfig::default() });
        assert_eq!(checker.report(Vec::new()), Ok(()));
        assert_eq!(checker.report(vec![finding.clone()]).is_err(), mode == Mode::Strict);
        assert_eq!(checker.counters().violations(), 1);
    }
}

#[test]
fn healthy_steps_and_audits_allocate_nothing() {
    let engine = Engine::busy(PoolKind::Rows);
    let mut checker = Checker::new(CheckConfig::default());
    let mut step =
        |step| assert_eq!(checker.step(&engine.at_step(step), &engine), Ok(Checked::Audited));
    step(0);
    assert_eq!(allocation_counter::measure(|| (1..1100).for_each(step)).count_total, 0);
}

#[test]
fn pool_statistics_neither_overflow_nor_divide_by_zero() {
    let busy = Engine::busy(PoolKind::Full).figures;
    assert_eq!((busy.used(), busy.usage()), (7, 7.0 / 12.0));
    assert_eq!(PoolFigures::new(PoolKind::Full, 0).usage(), 0.0);
    let wrapped = PoolFigures { available: u32::MAX, evictable: 6, ..busy };
    assert_eq!((wrapped.balanced(), wrapped.used()), (false, 0));
}

#[test]
fn a_drifted_counter_gives_the_recount_and_the_size_of_the_gap() {
    let mut engine = unused(PoolKind::Full, 40);
    engine.figures.available = 37;
    let violation = Checker::new(CheckConfig::default()).audit(&engine).unwrap_err();
    let counts = Vec::from_iter(violation.findings.iter().map(|found| (found.kind, found.count)));
    assert_eq!(counts, [(FaultKind::CounterDrift, 40), (FaultKind::Equation, 3)]);
}
