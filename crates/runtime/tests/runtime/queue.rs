//! The orders of admission, preemption, and a full queue.

use batchloom_runtime::*;

use crate::rig::{Rig, pool, request, solo};

fn ranked(id: u64, priority: i32, outputs: u32) -> Request {
    let first = id as u32 * 100;
    Request { priority: Some(priority), ..request(id, first..first + 8, outputs) }
}

#[test]
fn f10_a_cold_request_is_overtaken_no_more_than_the_limit() {
    let mut rig = Rig::new(&Settings {
        queue: QueueOrder::Lpm,
        max_running: 1,
        overtake_limit: 10,
        ..pool(16, 4)
    });
    rig.serve(request(0, 0..9, 1));
    rig.submit(request(1, 50..59, 1));
    for id in 2..40 {
        rig.submit(request(id, 0..9, 1));
        rig.step();
    }
    assert_eq!(rig.admitted.iter().position(|&id| id == 1), Some(1 + 10));
}

#[test]
fn priority_decides_the_order_only_under_the_priority_order() {
    for (queue, order) in [(QueueOrder::Fcfs, [0, 1, 2, 3]), (QueueOrder::Priority, [2, 3, 1, 0])] {
        let mut rig = Rig::new(&Settings { queue, max_running: 1, ..pool(16, 4) });
        rig.submit(request(0, 0..8, 2));
        [(1, -5), (2, 3), (3, 3)]
            .into_iter()
            .for_each(|(id, priority)| rig.submit(ranked(id, priority, 2)));
        rig.drain();
        assert_eq!(rig.admitted, order);
    }
}

#[test]
fn preemption_needs_more_than_the_margin_and_takes_the_fewest() {
    for (priority, preempted) in [(10, 0), (11, 1)] {
        let mut rig = Rig::new(&Settings { queue: QueueOrder::Priority, ..pool(8, 4) });
        (1..=2).for_each(|id| rig.submit(ranked(id, 0, 8)));
        rig.launch();
        rig.submit(ranked(3, priority, 8));
        rig.drain();
        assert_eq!([1, 2].map(|id| rig.done[&id].retractions), [0, preempted]);
        assert_eq!(rig.done[&2].output, solo(200..208, 8));
    }
}

#[test]
fn nobody_is_preempted_in_vain() {
    let mut rig = Rig::new(&Settings { queue: QueueOrder::Priority, ..pool(8, 4) });
    rig.submit(ranked(1, 50, 8));
    rig.submit(ranked(2, 0, 8));
    rig.step();
    rig.submit(Request { priority: Some(50), ..request(3, 0..24, 1) });
    rig.drain();
    assert_eq!(rig.runtime.stats().preemptions, 0);
}

#[test]
fn retraction_takes_the_lowest_priority_which_keeps_its_place_and_its_pages() {
    let mut rig = Rig::new(&Settings { conservativeness: 0.0, ..pool(6, 4) });
    rig.submit(ranked(1, 0, 9));
    rig.submit(ranked(2, 1, 9));
    rig.submit(ranked(3, 9, 1));
    rig.drain();
    assert_eq!(rig.admitted, [1, 2, 1, 3]);
    // One of its three pages was evicted for the survivor.
    assert_eq!(rig.runtime.stats().prefill_tokens, 3 * 8 + 5);
}

#[test]
fn a_full_queue_takes_only_a_better_request() {
    let mut rig =
        Rig::new(&Settings { queue: QueueOrder::Priority, max_waiting: Some(2), ..pool(16, 4) });
    (1..=2).for_each(|id| rig.submit(ranked(id, 0, 1)));
    assert_eq!(rig.runtime.submit(ranked(3, 0, 1), rig.now), Err(Refusal::QueueFull(2)));
    rig.submit(ranked(4, 1, 1));
    rig.drain();
    assert_eq!((rig.done[&2].finish, rig.admitted), (Finish::Displaced, vec![4, 1]));
}

#[test]
fn requests_that_want_rows_take_turns_at_the_host_memory() {
    let capture = Some(Capture::Indexer);
    let mut rig =
        Rig::new(&Settings { capture, capture_budget_mib: 1, chunk: 512, ..pool(512, 64) });
    let wants_rows =
        |id, prompt| Request { rows_from: Some(<_>::default()), ..request(id, prompt, 2) };
    assert!(matches!(rig.runtime.submit(wants_rows(0, 0..30_000), rig.now), Err(Refusal::Rows(_))));
    rig.submit(wants_rows(1, 0..7000));
    rig.submit(wants_rows(2, 1..7000));
    while rig.done.is_empty() {
        assert_eq!(rig.step(), [1]);
    }
    rig.drain();
    assert_eq!(rig.done[&2].rows.as_ref().unwrap().as_ref().unwrap().shape()[0], 7000);
}
