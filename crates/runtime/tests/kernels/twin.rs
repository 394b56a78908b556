//! The twin against a plain model, and the wording of its findings.

use std::collections::BTreeMap;

use batchloom_invariants::{FaultKind, PoolKind};
use batchloom_runtime::ownership::{Auditor, Claims, Fault};
use proptest::prelude::*;

use crate::state::{self, State};

/// Counts how often each id is listed in each way, and compares rows entry by entry.
fn model(state: &State) -> Vec<Fault> {
    let live = |request: &state::Request| -> Vec<u32> {
        let row = state.row(request.row).iter();
        row.skip(request.first).take(request.pages().len()).copied().collect()
    };
    let mut counts: BTreeMap<u32, [u64; 4]> = (1..=state.total).map(|id| (id, [0; 4])).collect();
    let mut count = |way: usize, id: u32| counts.entry(id).or_default()[way] += 1;
    for (way, ids) in [&state.free, &state.cached, &state.deferred].into_iter().enumerate() {
        ids.iter().for_each(|&id| count(way, id));
    }
    for request in &state.requests {
        for (at, id) in live(request).into_iter().enumerate() {
            count(if at < request.shared.len() { 3 } else { 2 }, id);
        }
    }
    let ends = |rows: &[u32]| Some([*rows.first()?, *rows.last()?]);
    let mut faults = BTreeMap::new();
    for (&id, &[free, cached, private, shared]) in &counts {
        let (valid, used) = ((1..=state.total).contains(&id), cached + private + shared);
        let two_owners = cached + private > 1 || (private > 0 && shared > 0);
        for (kind, count) in [
            (FaultKind::ReservedZero, u64::from(id == 0) * (free + used)),
            (FaultKind::OutOfRange, u64::from(id > state.total) * (free + used)),
            (FaultKind::DoubleFree, u64::from(valid && free > 1)),
            (FaultKind::UseAfterFree, u64::from(valid && free > 0 && used > 0)),
            (FaultKind::TwoOwners, u64::from(valid && two_owners)),
            (FaultKind::Lost, u64::from(valid && free + cached + private == 0)),
        ] {
            let first = || {
                let holders = state.requests.iter().filter(|request| live(request).contains(&id));
                let rows = ends(&holders.map(|request| request.row).collect::<Vec<_>>());
                Fault { kind, count: 0, page: Some(id), rows }
            };
            if count > 0 {
                faults.entry(kind).or_insert_with(first).count += count;
            }
        }
    }
    let differing = state.requests.iter().filter(|request| live(request) != request.pages());
    let rows: Vec<_> = differing.map(|request| request.row).collect();
    if !rows.is_empty() {
        let (kind, count) = (FaultKind::TableMismatch, rows.len() as u64);
        faults.insert(kind, Fault { kind, count, page: None, rows: ends(&rows) });
    }
    faults.into_values().collect()
}

proptest! {
    #[test]
    fn a_healthy_state_never_alarms(state in state::healthy()) {
        prop_assert_eq!(state.twin_report().faults().to_vec(), []);
    }

    #[test]
    fn reused_buffers_give_the_models_report(states in [state::damaged(), state::damaged()]) {
        let (mut claims, mut auditor) = (Claims::default(), Auditor::default());
        for state in &states {
            claims.gather(state.pool, state);
            prop_assert_eq!(&claims, &state.claims());
            let report = auditor.check(&claims, |row| state.row(row));
            prop_assert_eq!(report.faults(), model(state));
        }
    }

    #[test]
    fn the_deltas_build_the_expected_table(mut state in state::healthy()) {
        state.table.iter_mut().for_each(|row| row.fill(0));
        for (row, start, pages) in state.claims().deltas() {
            state.table[row as usize][start as usize..][..pages.len()].copy_from_slice(pages);
        }
        prop_assert!(state.twin_report().is_clean());
    }
}

fn findings(damage: impl FnOnce(&mut State)) -> Vec<String> {
    let mut state = State::small();
    damage(&mut state);
    state.twin_report().findings(&state.claims()).iter().map(ToString::to_string).collect()
}

#[test]
fn a_page_written_to_the_wrong_row_names_both_requests() {
    assert_eq!(
        findings(|state| state.table[2][1] = 8),
        [
            "two owners in the full pool: page 8 (request 98, request 99): \
             in rows 1 and 2 of the table",
            "table mismatch in the rows pool: row 2 (request 98): \
             the table does not hold the host's full pages",
            "lost in the full pool: page 10 (request 98): in no row of the table",
        ]
    );
}

#[test]
fn rows_with_swapped_pages_mismatch_though_every_page_has_one_owner() {
    assert_eq!(
        findings(|state| (state.table[1][2], state.table[2][2]) = (11, 8)),
        ["table mismatch in the rows pool: rows 1, 2 (request 98, request 99): \
          the table does not hold the host's full pages"]
    );
}

#[test]
fn holders_without_a_row_are_named() {
    assert_eq!(
        findings(|state| state.deferred.push(6)),
        ["two owners in the full pool: page 6 (cache node 0, deferred free of request 7): \
          in no row of the table"]
    );
}

#[test]
fn a_pool_without_a_table_has_no_rows() {
    let mut claims = Claims::default();
    claims.gather(PoolKind::State, &State::small());
    assert_eq!((claims.total(), claims.free(), claims.rows()), (2, &[1, 2][..], &[][..]));
}
