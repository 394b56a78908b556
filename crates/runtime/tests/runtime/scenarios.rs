//! The ways in which schedulers break, on plain pools.

use std::time::Duration;

use batchloom_runtime::{
    pool_alloc::{PoolId, TokenCount},
    prefix_cache::{Key, MediaSpan, Namespace, PinError},
    *,
};

use crate::rig::{Rig, pool, request, solo};

#[test]
fn f1_an_early_stop_returns_the_draft_slots_and_the_row() {
    let mut rig = Rig::new(&Settings { draft_tokens: 4, ..pool(8, 4) });
    let stop_tokens = solo(0..5, 2)[1..].to_vec();
    rig.submit(Request { stop_tokens, ..request(1, 0..5, 20) });
    rig.step();
    rig.launch();
    assert_eq!(rig.pools()[0].available, 5);
    rig.commit();
    assert_eq!((rig.done[&1].finish, &rig.done[&1].output), (Finish::Stop, &solo(0..5, 2)));
    assert_eq!(rig.cached_at_rest(), 1);
}

#[test]
fn f2_a_second_abort_changes_nothing() {
    let mut rig = Rig::new(&Settings { chunk: 10, ..pool(4, 8) });
    rig.submit(request(1, 0..12, 5));
    rig.step();
    rig.step();
    rig.abort(1);
    let before = rig.pools();
    assert!(!rig.runtime.abort(RequestId(1), rig.now).unwrap());
    assert_eq!((rig.pools(), rig.cached_at_rest()), (before, 1));
}

#[test]
fn f3_an_abort_in_mid_prefill_has_one_result_and_no_further_chunk() {
    let mut rig = Rig::new(&Settings { chunk: 8, ..pool(8, 4) });
    rig.submit(request(1, 0..24, 4));
    rig.step();
    rig.launch();
    rig.abort(1);
    assert_eq!((rig.done[&1].finish, rig.plan()), (Finish::Aborted, Plan::Wait));
    assert_eq!(rig.pools()[0].deferred, 2);
    rig.commit();
    assert_eq!((rig.plan(), rig.cached_at_rest()), (Plan::Idle, 2));
}

#[test]
fn f4_pages_of_a_step_in_flight_are_not_reused() {
    let mut rig = Rig::new(&pool(2, 4));
    let stop_tokens = solo(0..2, 4)[3..].to_vec();
    rig.submit(Request { stop_tokens, ..request(1, 0..2, 7) });
    rig.submit(request(2, 10..17, 1));
    for _ in 1..=3 {
        assert_eq!(rig.step(), [1]);
    }
    assert_eq!((rig.launch(), rig.launch()), (vec![1], vec![1]));
    rig.commit();
    assert_eq!(rig.done[&1].output, solo(0..2, 4));
    assert_eq!((rig.plan(), rig.pools()[0].used()), (Plan::Wait, 2));
    rig.commit();
    assert_eq!(rig.step(), [2]);
    assert_eq!(rig.runtime.stats().output_tokens, 5);
}

#[test]
fn f5_a_prefill_that_has_not_completed_is_no_hit() {
    let mut rig = Rig::new(&pool(8, 4));
    rig.submit(request(1, 0..16, 1));
    rig.launch();
    rig.abort(1);
    assert_eq!(rig.serve(request(2, 0..16, 1)).hit_tokens, TokenCount(0));
}

#[test]
fn f6_a_request_that_does_not_fit_keeps_nothing_and_evicts_nothing() {
    let mut rig = Rig::new(&pool(4, 4));
    rig.serve(request(0, 0..8, 1));
    rig.submit(request(1, 20..25, 3));
    rig.step();
    rig.submit(request(2, 0..9, 1));
    rig.launch();
    for retry in 0..100 {
        // Each arrival makes admission try again.
        rig.submit(request(10 + retry, 50..51, 1));
        rig.abort(10 + retry);
        if retry == 0 {
            assert_eq!(rig.launch(), [1]);
            rig.commit();
        } else {
            assert_eq!(rig.plan(), Plan::Wait);
        }
        let pools = rig.pools();
        assert_eq!(
            (pools[0].evictable, pools[0].uncached + pools[0].protected, pools[1].used()),
            (2, 2, 1)
        );
    }
    rig.drain();
    assert_eq!(rig.done[&2].hit_tokens, TokenCount(8));
}

#[test]
fn f7_admission_counts_pages_and_not_tokens() {
    let mut rig = Rig::new(&pool(3, 16));
    (0..4).for_each(|id| rig.submit(request(id, id as u32..id as u32 + 1, 10)));
    assert_eq!(rig.step(), [0, 1, 2]);
    rig.drain();
    assert_eq!((rig.done.len(), rig.runtime.stats().retractions), (4, 0));
}

#[test]
fn f8_only_what_cannot_fit_alone_is_refused() {
    let mut rig = Rig::new(&pool(4, 4));
    let too_large = Err(Refusal::TooLarge { pool: PoolId::Full, needed: 5, capacity: 4 });
    assert_eq!(rig.runtime.submit(request(1, 0..17, 1), rig.now), too_large);
    assert_eq!(rig.runtime.submit(request(1, 0..3, 15), rig.now), too_large);
    assert_eq!(rig.serve(request(2, 0..3, 14)).output, solo(0..3, 14));
    assert_eq!(rig.serve(request(3, 20..36, 1)).finish, Finish::Length);
}

#[test]
fn clamping_gives_the_longest_output_that_fits() {
    let mut rig = Rig::new(&Settings { clamp_output: true, context_len: Some(14), ..pool(4, 4) });
    assert_eq!(rig.serve(request(1, 0..3, u32::MAX)).output, solo(0..3, 12));
    let refusal = Refusal::BeyondContext { positions: 15, context_len: TokenCount(14) };
    assert_eq!(rig.runtime.submit(request(2, 0..15, 9), rig.now), Err(refusal));
}

#[test]
fn f9_only_the_newer_request_is_retracted_and_both_finish() {
    let mut rig = Rig::new(&Settings { conservativeness: 0.0, ..pool(6, 4) });
    rig.submit(request(1, 0..8, 12));
    rig.submit(request(2, 10..18, 12));
    rig.drain();
    assert_eq!((rig.done[&1].retractions, rig.done[&2].retractions), (0, 1));
    assert_eq!([&rig.done[&1].output, &rig.done[&2].output], [&solo(0..8, 12), &solo(10..18, 12)]);
    assert!(rig.runtime.stats().steps <= 60);
}

#[test]
fn f11_a_duplicate_id_is_refused_and_the_first_goes_on() {
    let mut rig = Rig::new(&pool(8, 4));
    rig.submit(request(1, 0..5, 4));
    rig.step();
    assert_eq!(
        rig.runtime.submit(request(1, 9..12, 1), rig.now),
        Err(Refusal::DuplicateId(RequestId(1)))
    );
    rig.drain();
    assert_eq!(rig.done[&1].output, solo(0..5, 4));
}

#[test]
fn f16_salts_adapters_and_media_keep_requests_apart() {
    let mut rig = Rig::new(&pool(32, 4));
    let mut id = 0;
    let mut hit = |salt: &str, adapter: &str, digest: u8| {
        let namespace =
            Namespace { salt: Some(salt.into()), adapter: Some(adapter.into()), ..<_>::default() };
        let media = vec![MediaSpan {
            start: TokenCount(4),
            len: TokenCount(2),
            digest: [0, 0, 0, 0, digest].into(),
        }];
        id += 1;
        rig.serve(Request { namespace, media, ..request(id, 0..9, 1) }).hit_tokens.0
    };
    assert_eq!(
        [hit("ab", "c", 1), hit("a", "bc", 1), hit("ab", "c", 2), hit("ab", "c", 1)],
        [0, 0, 4, 8]
    );
}

#[test]
fn f17_an_invalidation_while_busy_leaves_nothing_stale_to_hit() {
    let mut rig = Rig::new(&pool(8, 4));
    rig.submit(request(1, 0..9, 6));
    rig.step();
    assert!(matches!(rig.runtime.flush(), Err(RuntimeError::Busy)));
    rig.runtime.invalidate(None);
    rig.drain();
    assert_eq!((&rig.done[&1].output.clone(), rig.cached_at_rest()), (&solo(0..9, 6), 0));
    assert_eq!(rig.serve(request(2, 0..9, 1)).hit_tokens, TokenCount(0));
    rig.runtime.flush().unwrap();
    assert_eq!(rig.cached_at_rest(), 0);
}

/// Each runtime's hash maps have seeds of their own.
#[test]
fn f19_ranks_with_different_clocks_plan_identical_batches() {
    let settings =
        Settings { conservativeness: 0.0, queue: QueueOrder::Lpm, chunk: 8, ..pool(12, 4) };
    let mut ranks = [Rig::new(&settings), Rig::new(&settings)];
    for step in 0..400 {
        for (rig, rate) in ranks.iter_mut().zip([1, 977]) {
            rig.now = Duration::from_millis(step * rate);
            if step % 4 == 0 {
                let first = step as u32 % 7 * 100;
                rig.submit(request(step, first..first + 9 + step as u32 % 5, 11));
            }
            rig.step();
        }
        assert_eq!(ranks[0].batch, ranks[1].batch);
    }
    assert!(ranks[0].runtime.stats().retractions > 0);
}

#[test]
fn identical_prompts_that_arrive_together_compute_their_shared_pages_once() {
    for queue in [QueueOrder::Fcfs, QueueOrder::Lpm, QueueOrder::Priority] {
        let mut rig = Rig::new(&Settings { queue, chunk: 64, ..pool(256, 16) });
        (0..32).for_each(|id| rig.submit(request(id, 0..165, 2)));
        rig.drain();
        assert_eq!(rig.runtime.stats().prefill_tokens, 160 + 32 * 5);
    }
}

#[test]
fn a_mixed_batch_decodes_beside_a_prefill() {
    let mut rig = Rig::new(&Settings { mixed: true, chunk: 8, ..pool(16, 4) });
    rig.submit(request(1, 0..4, 9));
    rig.step();
    rig.submit(request(2, 10..30, 2));
    assert_eq!(rig.step(), [2, 1]);
    assert_eq!((rig.batch.token_count(), rig.batch.is_decode()), (TokenCount(9), false));
}

#[test]
fn an_output_that_does_not_match_its_step_is_refused_whole() {
    let mut rig = Rig::new(&pool(8, 4));
    let mut output = StepOutput::default();
    assert!(matches!(rig.runtime.commit(&output, rig.now), Err(RuntimeError::NoStep)));
    (1..=2).for_each(|id| rig.submit(request(id, 0..2, 1)));
    rig.launch();
    output.push(&[7]);
    assert!(matches!(rig.runtime.commit(&output, rig.now), Err(RuntimeError::OutputCount { .. })));
    output.push(&[7, 8]);
    let error = rig.runtime.commit(&output, rig.now).unwrap_err();
    assert!(matches!(error, RuntimeError::TokenCount { request: RequestId(2), got: 2, .. }));
    rig.commit();
    assert_eq!(rig.done[&1].output, solo(0..2, 1));
}

#[test]
fn steady_decode_allocates_nothing() {
    let mut runtime =
        Runtime::new(&Settings { checks: <_>::default(), ..pool(1 << 16, 16) }).unwrap();
    let (mut batch, mut output, now) = (Batch::default(), StepOutput::default(), Duration::ZERO);
    (0..8).for_each(|id| runtime.submit(request(id, id as u32..40, 4000), now).unwrap());
    (0..8).for_each(|_| output.push(&[1]));
    let mut decode = |steps| {
        for _ in 0..steps {
            assert_eq!(runtime.plan(&mut batch, now).unwrap(), Plan::Step);
            runtime.commit(&output, now).unwrap();
        }
    };
    decode(1100);
    assert_eq!(allocation_counter::measure(|| decode(800)).count_total, 0);
}

fn pinned(id: u64, first: u32, pages: u32) -> Request {
    let pin = Pin { id: PinId(id), tokens: TokenCount(4 * pages), lasts: Duration::from_secs(10) };
    Request { pin: Some(pin), ..request(id, first..first + 4 * pages + 1, 1) }
}

#[test]
fn a_pin_outlasts_pressure_within_its_cap_until_it_expires() {
    let mut rig = Rig::new(&pool(8, 4));
    let cached = |rig: &Rig| rig.runtime.kv().probe(Key::new(&Vec::from_iter(0..9))).0;
    assert_eq!(rig.serve(pinned(1, 0, 2)).pinned, Some(Ok(TokenCount(8))));
    let over_cap = PinError::OverCap { pool: PoolId::Full, wanted: 3, cap: 2 };
    assert_eq!(rig.serve(pinned(2, 50, 1)).pinned, Some(Err(over_cap)));
    rig.serve(request(3, 100..124, 1));
    assert_eq!((cached(&rig), rig.pools()[0].protected), (8, 2));
    rig.now = Duration::from_secs(10);
    rig.drain();
    assert_eq!(rig.cached_at_rest(), 8);
}

#[test]
fn a_pin_gives_way_to_a_request_that_needs_the_whole_pool() {
    let mut rig = Rig::new(&pool(8, 4));
    rig.serve(pinned(1, 0, 2));
    assert_eq!(rig.serve(request(2, 100..120, 13)).output, solo(100..120, 13));
}

#[test]
fn a_request_that_does_not_insert_hits_and_leaves_nothing() {
    let mut rig = Rig::new(&pool(8, 4));
    rig.serve(request(1, 0..5, 1));
    assert_eq!(
        rig.serve(Request { insert: false, ..request(2, 0..17, 5) }).hit_tokens,
        TokenCount(4)
    );
    assert_eq!(rig.cached_at_rest(), 1);
}
