//! The calls behind shared budgets, received KV, sessions and overlap.

use std::{num::NonZeroU32, time::Duration};

use batchloom_pool_alloc::{Exhausted, FreeList, PerPool, Pool, PoolId, Slabs, TokenCount};
use batchloom_prefix_cache::{Eviction, Key, KvManager, Layout, PinError, SequenceError};

use crate::{
    books::Books,
    rig::{self, manager, plain, prefill, serve, tokens},
};

fn windowed() -> Layout {
    Layout { window: NonZeroU32::new(4), ..plain(1) }
}

fn pages(full: u32, window: u32) -> PerPool {
    let mut counts = PerPool::only(PoolId::Full, full);
    counts[PoolId::Window] = window;
    counts
}

/// A KV page takes three of 100 slabs, and a window page two.
fn on_slabs() -> (KvManager, Slabs) {
    let (mut pools, slabs) = (rig::pools(0, 0, 0, 0, 0), Slabs::new(100, pages(3, 2)));
    pools.full = Pool::with_allocator(slabs.back(PoolId::Full, Box::new(FreeList::new(100))));
    pools.window = Pool::with_allocator(slabs.back(PoolId::Window, Box::new(FreeList::new(100))));
    pools.slabs = Some(slabs.clone());
    (KvManager::new(pools, rig::radix(windowed(), Eviction::Lru, false)), slabs)
}

#[test]
fn pools_on_slabs_supply_what_is_free_or_evictable_together() {
    let (mut kv, slabs) = on_slabs();
    serve(&mut kv, Key::new(&tokens(0..8)));
    let (running, _) = prefill(&mut kv, 1, Key::new(&tokens(100..104)));
    assert_eq!(slabs.available(), 100 - 5 * 12);
    assert_eq!(kv.can_supply(pages(16, 16)), Ok(()));
    let refusal = Exhausted { pool: PoolId::Full, wanted: 18, available: 14 };
    assert_eq!(kv.can_supply(pages(18, 18)), Err(refusal));

    let mut sequence = kv.match_prefix(2, Key::new(&[]));
    assert_eq!(kv.reserve(&mut sequence, TokenCount(18)).unwrap_err(), refusal.into());
    kv.reserve(&mut sequence, TokenCount(9)).unwrap();
    assert_eq!((kv.probe(Key::new(&tokens(0..9))), slabs.available()), (TokenCount(6), 5));
    kv.reserve(&mut sequence, TokenCount(16)).unwrap();
    assert_eq!(slabs.available(), 0);
    Books::audit(&kv, [&running, &sequence]);
}

#[test]
fn pins_stay_within_their_share_of_the_slabs() {
    let ((mut kv, _), prompt) = (on_slabs(), tokens(0..8));
    serve(&mut kv, Key::new(&prompt));
    let mut pin = |len| kv.pin(1, Key::new(&prompt[..len]), Duration::MAX);
    // Of 25 slabs, the window takes 8.
    assert_eq!(pin(5), Ok(TokenCount(5)));
    assert_eq!(pin(6), Err(PinError::OverCap { pool: PoolId::Full, wanted: 6, cap: 5 }));
}

#[test]
fn received_kv_takes_only_the_last_window() {
    let (mut kv, prompt) = (manager(windowed(), 32), tokens(0..21));
    serve(&mut kv, Key::new(&prompt[..6]));
    let (mut sequence, len) = (kv.match_prefix(1, Key::new(&prompt)), TokenCount(21));
    let demand = kv.demand_received(&sequence, len);
    assert_eq!([demand[PoolId::Full], demand[PoolId::Window]], [15, 5]);
    kv.reserve_received(&mut sequence, len).unwrap();
    assert_eq!((sequence.owned(), sequence.window_view().first.0), (demand, 16));
    kv.commit(&mut sequence, Key::new(&prompt), len).unwrap();
    kv.release(sequence).unwrap();
    assert_eq!(kv.probe(Key::new(&prompt)), TokenCount(20));
    Books::audit(&kv, []);
}

#[test]
fn received_kv_replaces_the_window_that_the_sequence_had() {
    let mut kv = manager(windowed(), 32);
    let mut sequence = kv.match_prefix(1, Key::new(&[]));
    for len in [TokenCount(3), TokenCount(21)] {
        kv.reserve_received(&mut sequence, len).unwrap();
    }
    assert_eq!(sequence.window_view().first.0, 16);
    Books::audit(&kv, [&sequence]);
}

#[test]
fn a_sequence_goes_back_as_far_as_its_window_reaches() {
    for (len, least) in [(3, 0), (10, 10)] {
        let mut kv = manager(windowed(), 32);
        let mut sequence = kv.match_prefix(1, Key::new(&[]));
        kv.reserve(&mut sequence, TokenCount(len)).unwrap();
        kv.advance(&mut sequence, TokenCount(len)).unwrap();
        let (wanted, least) = (TokenCount(0), TokenCount(least));
        let refusal = (least > wanted).then_some(SequenceError::TooShort { wanted, least });
        assert_eq!(kv.truncate(&mut sequence, wanted).err(), refusal);
    }
}

#[test]
fn a_limited_match_stops_at_a_page_boundary() {
    let (mut kv, prompt) = (manager(plain(4), 8), tokens(0..17));
    serve(&mut kv, Key::new(&prompt));
    assert_eq!(kv.match_within(1, Key::new(&prompt), TokenCount(11)).committed(), TokenCount(8));
}

#[test]
fn a_resumed_sequence_decodes_under_its_new_id_without_allocating() {
    let mut kv = manager(windowed(), 64);
    serve(&mut kv, Key::new(&tokens(100..164)));
    kv.invalidate(None);
    let (mut sequence, _) = prefill(&mut kv, 1, Key::new(&tokens(0..3)));
    kv.resume(&mut sequence, 2, TokenCount(5)).unwrap();
    kv.expect_len(&mut sequence, TokenCount(60));
    let decode = |len| {
        kv.reserve(&mut sequence, TokenCount(len)).unwrap();
        kv.advance(&mut sequence, TokenCount(len)).unwrap();
    };
    let heap = allocation_counter::measure(|| (4..=60).for_each(decode));
    assert_eq!((sequence.id(), heap.count_total), (2, 0));
}

#[test]
fn the_manager_defers_only_while_a_step_is_in_flight() {
    let mut kv = manager(plain(4), 8);
    let (sequence, _) = prefill(&mut kv, 1, Key::new(&tokens(0..5)));
    kv.launch();
    assert!(!kv.is_deferring());
    kv.release(sequence).unwrap();
    assert!(kv.is_deferring());
    kv.complete();
    assert!(!kv.is_deferring());
}
