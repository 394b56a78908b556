//! Windows, states, sessions, speculation, transfers and the unified pool.

use std::{ops::Range, time::Duration};

use batchloom_runtime::{
    invariants::PoolKind,
    pool_alloc::{PoolId, TokenCount},
    *,
};

use crate::rig::{Rig, pool, request, solo};

fn turn(session: u64, id: u64, prompt: Range<u32>, outputs: u32) -> Request {
    Request { session: Some(SessionId(session)), ..request(id, prompt, outputs) }
}

fn with_sessions(settings: &Settings) -> Rig {
    let mut rig = Rig::new(settings);
    (0..2).for_each(|id| rig.runtime.open_session(SessionId(id), rig.now).unwrap());
    rig
}

#[test]
fn f15_idle_sessions_do_not_wedge_the_pool_and_closing_waits_for_the_turn() {
    let mut rig = with_sessions(&Settings { cache: false, ..pool(8, 4) });
    rig.serve(turn(0, 1, 0..14, 2));
    rig.serve(turn(1, 2, 20..34, 2));
    assert_eq!(rig.pools()[0].session_held, 8);
    assert_eq!(rig.serve(request(3, 50..58, 1)).finish, Finish::Length);
    assert_eq!(rig.pools()[0].session_held, 4);

    rig.submit(turn(0, 4, 14..16, 3));
    rig.step();
    (0..2).for_each(|id| rig.runtime.close_session(SessionId(id)).unwrap());
    rig.drain();
    assert_eq!(rig.done[&4].output, solo((0..14).chain(solo(0..14, 2)).chain(14..16), 3));
    assert_eq!(rig.cached_at_rest(), 0);
    assert_eq!(
        rig.runtime.submit(turn(0, 5, 0..1, 1), rig.now),
        Err(Refusal::NoSession(SessionId(0)))
    );
}

#[test]
fn a_turn_computes_only_what_is_new_and_an_aborted_one_leaves_no_trace() {
    let mut rig = with_sessions(&pool(16, 4));
    rig.serve(turn(0, 1, 0..7, 4));
    rig.submit(turn(0, 2, 90..99, 9));
    assert_eq!(
        rig.runtime.submit(turn(0, 3, 0..1, 1), rig.now),
        Err(Refusal::SessionBusy(SessionId(0)))
    );
    rig.step();
    assert_eq!(rig.batch.entries()[0].start, TokenCount(10));
    rig.abort(2);
    assert_eq!(
        rig.serve(turn(0, 3, 7..9, 2)).output,
        solo((0..7).chain(solo(0..7, 4)).chain(7..9), 2)
    );
}

#[test]
fn an_idle_session_times_out() {
    let mut rig = with_sessions(&Settings { session_timeout_s: Some(5.0), ..pool(16, 4) });
    rig.now = Duration::from_secs(4);
    rig.serve(turn(0, 1, 0..7, 1));
    rig.now = Duration::from_secs(8);
    assert_eq!(
        rig.runtime.submit(turn(1, 2, 0..1, 1), rig.now),
        Err(Refusal::NoSession(SessionId(1)))
    );
    assert_eq!(rig.pools()[0].session_held, 1);
    rig.now = Duration::from_secs(10);
    rig.drain();
    assert_eq!(rig.cached_at_rest(), 1);
}

#[test]
fn a_session_keeps_no_kv_from_before_an_invalidation() {
    let mut rig = with_sessions(&pool(16, 4));
    rig.serve(turn(0, 1, 0..7, 1));
    rig.submit(turn(1, 2, 20..27, 3));
    rig.step();
    rig.runtime.invalidate(None);
    rig.drain();
    for session in 0..2 {
        assert_eq!(rig.serve(turn(session, 3 + session, 0..1, 1)).hit_tokens, TokenCount(0));
    }
}

#[test]
fn invalidating_one_namespace_leaves_other_tenants_sessions_alone() {
    let mut rig = with_sessions(&Settings { cache: false, ..pool(16, 4) });
    let namespace = |session: u64| prefix_cache::Namespace {
        salt: Some(session.to_string().into()),
        ..<_>::default()
    };
    let salted =
        |session, id| Request { namespace: namespace(session), ..turn(session, id, 0..7, 1) };
    (0..2).for_each(|session| rig.submit(salted(session, session)));
    rig.drain();
    rig.runtime.invalidate(Some(&namespace(0)));
    assert_eq!([0, 1].map(|session| rig.serve(salted(session, 2 + session)).hit_tokens.0), [0, 7]);
}

#[test]
fn f28_waiting_requests_and_idle_sessions_that_hold_states_are_no_finding() {
    let mut rig = with_sessions(&Settings { state_slots: Some(6), ..pool(16, 64) });
    rig.serve(turn(0, 1, 0..100, 2));
    rig.submit(turn(0, 2, 0..5, 2));
    let states = rig.pools().into_iter().find(|pool| pool.pool == PoolKind::State).unwrap();
    assert_eq!((states.session_held, rig.runtime.stats().violations), (1, 0));
}

#[test]
fn window_pages_slide_out_so_a_context_can_outgrow_their_pool() {
    for full_layers in [true, false] {
        let pages = if full_layers { 40 } else { 5 };
        let mut rig = Rig::new(&Settings {
            window: Some(6),
            window_ratio: 0.125,
            full_layers,
            ..pool(pages, 4)
        });
        assert_eq!(rig.runtime.dimensions().pools[PoolId::Window], 5);
        assert_eq!(rig.serve(request(1, 0..101, 40)).output, solo(0..101, 40));
        let history = (0..101).chain(solo(0..101, 40)).collect::<Vec<_>>();
        assert_eq!(rig.serve(Request::new(RequestId(2), history, 1)).hit_tokens, TokenCount(140));
    }
}

#[test]
fn a_hit_ends_at_a_saved_state_and_the_branch_is_saved_for_the_next() {
    for int8_checkpoints in [false, true] {
        let mut rig =
            Rig::new(&Settings { state_slots: Some(9), int8_checkpoints, ..pool(64, 16) });
        let mut hit = |id: u32| {
            let prompt = Vec::from_iter((0..140).chain(id * 1000..id * 1000 + 200));
            rig.serve(Request::new(RequestId(id.into()), prompt, 2)).hit_tokens.0
        };
        assert_eq!([1, 2, 3].map(&mut hit), [0, 0, 128]);
        assert_eq!(rig.runtime.stats().states_restored, 1);
    }
}

#[test]
fn speculation_takes_fewer_steps_and_hits_only_where_the_next_token_agrees() {
    let mut rig = Rig::new(&Settings { draft_tokens: 3, ..pool(64, 4) });
    assert_eq!(rig.serve(request(1, 0..9, 100)).output, solo(0..9, 100));
    let stats = rig.runtime.stats();
    assert!(0 < stats.accepted_drafts && stats.accepted_drafts < stats.drafts);
    assert_eq!(stats.steps + stats.accepted_drafts, 100);
    assert_eq!(rig.serve(request(2, 0..10, 1)).hit_tokens, TokenCount(8));
    let other_ninth = Vec::from_iter((0..8).chain(50..52));
    assert_eq!(rig.serve(Request::new(RequestId(3), other_ninth, 1)).hit_tokens, TokenCount(4));
}

#[test]
fn context_parallel_pages_are_wider_and_their_equation_is_exact() {
    let mut rig = Rig::new(&Settings { dcp: 4, ..pool(3, 2) });
    assert_eq!(rig.serve(request(1, 0..20, 5)).output, solo(0..20, 5));
    assert_eq!(rig.cached_at_rest(), 3);
}

#[test]
fn a_transfer_keeps_its_pages_until_it_ends_even_if_it_is_aborted() {
    let mut rig = Rig::new(&Settings {
        remote_prefill: true,
        max_running: 1,
        transfer_rows: 2,
        ..pool(16, 4)
    });
    (1..=4).for_each(|id| rig.submit(request(id, id as u32..id as u32 + 8, 3)));
    assert!(rig.step().is_empty());
    assert_eq!((rig.batch.transfers().len(), rig.plan()), (3, Plan::Wait));
    rig.abort(1);
    assert_eq!((rig.done.len(), rig.pools()[0].uncached), (0, 6));
    rig.land_transfer();
    assert_eq!((rig.done[&1].finish, rig.pools()[0].used()), (Finish::Aborted, 4));

    rig.worker.poll_transfer().unwrap();
    rig.runtime.end_transfer(RequestId(2), TransferEnd::Failed, rig.now).unwrap();
    let again = rig.runtime.end_transfer(RequestId(2), TransferEnd::Failed, rig.now);
    assert!(matches!(again, Err(RuntimeError::NoTransfer(RequestId(2)))));
    rig.drain();
    assert_eq!(
        (rig.done[&2].finish, &rig.done[&4].output),
        (Finish::TransferFailed, &solo(4..12, 3))
    );
    assert_eq!((rig.cached_at_rest(), rig.runtime.stats().prefill_tokens), (4, 0));
}

#[test]
fn a_unified_pool_follows_demand_either_way() {
    // 8 pages and 2 states of 8 pages each make 24 slabs.
    let settings = Settings { state_slots: Some(2), cache: false, ..pool(8, 4) };
    assert!(Rig::new(&settings).runtime.submit(request(1, 0..64, 1), Duration::ZERO).is_err());
    let mut rig = Rig::new(&Settings { unified: true, ..settings });
    assert_eq!(rig.serve(request(1, 0..64, 1)).finish, Finish::Length);
    let refusal = Refusal::TooManySlabs { needed: 25, capacity: 24 };
    assert_eq!(rig.runtime.submit(request(2, 0..65, 1), rig.now), Err(refusal));
    (3..=5).for_each(|id| rig.submit(request(id, 0..4, 2)));
    assert_eq!(rig.step(), [3, 4]);
}
