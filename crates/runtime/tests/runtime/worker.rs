//! The simulated worker, and the audit of its table, must be able to fail.

use batchloom_runtime::{
    invariants::FaultKind,
    pool_alloc::PoolId,
    sim::{SimError, SimWorker},
    *,
};

use crate::rig::{Rig, pool, request};

fn fails(rig: &mut Rig) -> SimError {
    assert_eq!(rig.runtime.plan(&mut rig.batch, rig.now).unwrap(), Plan::Step);
    *rig.worker.launch(&rig.batch, rig.runtime.hooks()).unwrap_err().downcast().unwrap()
}

#[test]
fn a_hit_on_pages_that_this_worker_never_wrote_is_stale() {
    let window = Settings { window: Some(70), full_layers: false, ..pool(8, 64) };
    for (settings, stale) in [(pool(8, 64), PoolId::Full), (window, PoolId::Window)] {
        let mut rig = Rig::new(&settings);
        rig.serve(request(1, 0..130, 1));
        rig.worker = SimWorker::default();
        rig.worker.allocate(rig.runtime.dimensions()).unwrap();
        rig.submit(request(2, 0..131, 1));
        assert!(
            matches!(fails(&mut rig), SimError::Stale { request: RequestId(2), pool, .. } if pool == stale)
        );
    }
}

#[test]
fn another_requests_state_is_stale() {
    let mut rig = Rig::new(&Settings { state_slots: Some(6), checks: no_checks(), ..pool(8, 4) });
    (1..=2).for_each(|id| rig.submit(request(id, id as u32..5, 9)));
    rig.step();
    let (_, mut sequences) = rig.runtime.corrupt();
    sequences[1].corrupt().0.states.corrupt()[0] = sequences[0].state().unwrap().0;
    assert!(matches!(fails(&mut rig), SimError::Stale { pool: PoolId::State, .. }));
}

#[test]
fn a_page_of_a_step_in_flight_is_not_to_be_written() {
    let mut rig = Rig::new(&Settings { checks: no_checks(), ..pool(8, 4) });
    rig.submit(request(1, 0..3, 9));
    rig.launch();
    let (kv, sequences) = rig.runtime.corrupt();
    kv.corrupt().0.full.corrupt().free(&[sequences[0].view().private[0].0]);
    rig.submit(request(2, 5..8, 9));
    assert!(matches!(fails(&mut rig), SimError::Reused { request: RequestId(2), .. }));
}

#[test]
fn a_table_that_has_missed_an_update_stops_the_runtime() {
    let mut rig = Rig::new(&pool(8, 4));
    let mut table = PageTable::full(rig.runtime.dimensions());
    rig.submit(request(1, 0..6, 9));
    rig.step();
    rig.launch();
    let mut output = StepOutput::default();
    output.push(&[0]);
    table.apply(&rig.batch);
    table.audit(&rig.batch, &mut output.findings);
    let Err(RuntimeError::Violation(violation)) = rig.runtime.commit(&output, rig.now) else {
        panic!()
    };
    assert_eq!(violation.findings[0].kind, FaultKind::TableMismatch);
    assert!(matches!(rig.runtime.plan(&mut rig.batch, rig.now), Err(RuntimeError::Violation(_))));
}

#[test]
fn a_token_that_reaches_the_wrong_weights_fails() {
    let mut rig = Rig::new(&pool(64, 4));
    let placement = rig.worker.model().placement.unwrap();
    let rows = placement.layers().iter().map(|layer| layer.slot_to_expert().iter().rev().copied());
    let unmoved = eplb::Placement::new(placement.topology(), placement.experts(), rows).unwrap();
    let mut manager = eplb::Manager::new(eplb::Config::default(), &unmoved).unwrap();
    rig.submit(request(1, 0..99, 1));
    assert_eq!(rig.runtime.plan(&mut rig.batch, rig.now).unwrap(), Plan::Step);
    let error =
        rig.worker.launch(&rig.batch, Hooks { experts: Some(&mut manager), ..Hooks::default() });
    assert!(matches!(error.unwrap_err().downcast_ref(), Some(SimError::WrongExpert { .. })));
}

fn no_checks() -> invariants::CheckConfig {
    invariants::CheckConfig { audit_every: Some(0), ..<_>::default() }
}
