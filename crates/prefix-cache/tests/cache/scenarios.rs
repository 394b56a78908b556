//! Ways in which prefix caches have broken, one test each.

use std::num::NonZeroU32;

use batchloom_pool_alloc::{PageCount, PoolId, TokenCount};
use batchloom_prefix_cache::{
    Eviction, Holder, Key, KvManager, Layout, MediaSpan, Namespace, Order, SavedId, SequenceError,
};

use crate::{
    books::Books,
    rig::{self, manager, plain, prefill, serve, tokens},
};

fn free(kv: &KvManager, pool: PoolId) -> u32 {
    kv.pools().allocator(pool).available()
}

fn windowed(pages: u32, window_pages: u32) -> KvManager {
    let layout = Layout { window: NonZeroU32::new(4), ..plain(1) };
    let pools = rig::pools(pages, window_pages, 0, 0, 0);
    KvManager::new(pools, rig::radix(layout, Eviction::Lru, false))
}

/// Takes `pages` for a sequence that shares nothing, and frees them again.
fn squeeze(kv: &mut KvManager, pages: u32) {
    let mut sequence = kv.match_prefix(99, Key::new(&[]));
    kv.reserve(&mut sequence, kv.layout().page.tokens_in(PageCount(pages))).unwrap();
    kv.release(sequence).unwrap();
}

#[test]
fn f1_unused_draft_slots_go_back() {
    let (mut kv, prompt) = (manager(plain(4), 8), tokens(0..5));
    let mut sequence = kv.match_prefix(1, Key::new(&prompt));
    kv.reserve(&mut sequence, TokenCount(5 + 4)).unwrap();
    assert_eq!((free(&kv, PoolId::Full), free(&kv, PoolId::Row)), (5, 3));
    kv.commit(&mut sequence, Key::new(&prompt), TokenCount(5)).unwrap();
    kv.release(sequence).unwrap();

    assert_eq!(Books::audit(&kv, []).cached(PoolId::Full).count(), 1);
    assert_eq!((free(&kv, PoolId::Full), free(&kv, PoolId::Row)), (7, 4));
}

#[test]
fn f5_pages_that_were_never_computed_are_no_hit() {
    let (mut kv, prompt) = (manager(plain(4), 8), tokens(0..16));
    let mut first = kv.match_prefix(1, Key::new(&prompt));
    kv.reserve(&mut first, TokenCount(16)).unwrap();
    assert_eq!(kv.probe(Key::new(&prompt)), TokenCount(0));
    kv.release(first).unwrap();
    assert_eq!(serve(&mut kv, Key::new(&prompt)), 0);
    Books::audit(&kv, []);
}

#[test]
fn f6_a_failed_admission_keeps_nothing_and_evicts_nothing() {
    let (mut kv, prompt) = (manager(plain(4), 4), tokens(0..9));
    serve(&mut kv, Key::new(&prompt[..8]));
    let (running, _) = prefill(&mut kv, 1, Key::new(&tokens(20..28)));
    let before = Books::audit(&kv, [&running]);
    for _ in 0..100 {
        let mut waiting = kv.match_prefix(2, Key::new(&prompt));
        assert_eq!(waiting.committed(), TokenCount(8));
        let refusal = kv.reserve(&mut waiting, TokenCount(9)).unwrap_err();
        assert_eq!(refusal.to_string(), "wanted 1 KV pages, but only 0 are available");
        kv.release(waiting).unwrap();
        assert_eq!(Books::audit(&kv, [&running]), before);
    }
    kv.release(running).unwrap();
    assert_eq!(serve(&mut kv, Key::new(&prompt)), 8);
}

#[test]
fn f12_a_match_needs_a_whole_window_behind_it() {
    let mut kv = windowed(64, 16);
    serve(&mut kv, Key::new(&tokens(0..12)));
    squeeze(&mut kv, 12);
    assert_eq!(kv.cache().totals().evictable[PoolId::Window], 4);

    assert_eq!(kv.probe(Key::new(&tokens((0..10).chain(50..55)))), TokenCount(0));
    assert_eq!(kv.probe(Key::new(&tokens((0..12).chain(50..55)))), TokenCount(12));
    squeeze(&mut kv, 16);
    Books::audit(&kv, []);
    assert_eq!((free(&kv, PoolId::Full), free(&kv, PoolId::Window)), (64, 16));
}

#[test]
fn f13_a_window_lock_survives_a_split() {
    let mut kv = windowed(64, 16);
    let (first, _) = prefill(&mut kv, 1, Key::new(&tokens(0..12)));
    let window: Vec<_> = first.window_view().pages().collect();
    assert_eq!((first.window_view().first, window.len()), (PageCount(8), 4));

    assert_eq!(serve(&mut kv, Key::new(&tokens((0..10).chain([50])))), 10);
    squeeze(&mut kv, 12);
    let books = Books::audit(&kv, [&first]);
    assert!(books.cached(PoolId::Window).all(|id| window.iter().any(|page| page.0 == id)));
    assert_eq!(kv.cache().totals().protected[PoolId::Window], 4);
    assert_eq!(kv.probe(Key::new(&tokens(0..13))), TokenCount(12));

    kv.release(first).unwrap();
    Books::audit(&kv, []);
    assert!(kv.cache().totals().protected.is_zero());
}

#[test]
fn f14_a_state_is_attached_only_where_it_was_saved() {
    let layout = Layout { states: Some(rig::states(1, 4, false)), ..plain(8) };
    let (mut kv, text) = (manager(layout, 8), tokens(0..20));
    // Decoding passes the page boundary at 8 without saving, and the live state ends up at 12.
    let (mut decoded, _) = prefill(&mut kv, 1, Key::new(&text[..4]));
    assert_eq!(kv.reserve(&mut decoded, TokenCount(12)).unwrap(), []);
    kv.commit(&mut decoded, Key::new(&text), TokenCount(12)).unwrap();
    assert_eq!(kv.probe(Key::new(&text)), TokenCount(0));
    kv.release(decoded).unwrap();
    assert_eq!((free(&kv, PoolId::Full), free(&kv, PoolId::State)), (8, 4));

    let mut saver = kv.match_prefix(2, Key::new(&text[..12]));
    let orders = kv.reserve(&mut saver, TokenCount(12)).unwrap();
    let &[Order::Zero, Order::Save { at: TokenCount(8), to: saved }] = orders else {
        panic!("{orders:?}");
    };
    kv.commit(&mut saver, Key::new(&text), TokenCount(12)).unwrap();
    kv.release(saver).unwrap();

    let mut reader = kv.match_prefix(3, Key::new(&text));
    assert_eq!(reader.committed(), TokenCount(8));
    assert_eq!(kv.reserve(&mut reader, TokenCount(10)).unwrap(), [Order::Restore(saved)]);
    let own = reader.state().unwrap();
    assert_ne!(SavedId::Exact(own), saved);
    assert_eq!(Books::audit(&kv, [&reader]).holder(PoolId::State, own.0), Holder::Sequence(3));
}

#[test]
fn a_cancelled_first_step_gets_its_state_order_again() {
    let mut kv = manager(Layout { states: Some(rig::states(1, 1, false)), ..plain(8) }, 8);
    let mut sequence = kv.match_prefix(1, Key::new(&[1, 2, 3]));
    for _ in 0..2 {
        kv.truncate(&mut sequence, TokenCount(0)).unwrap();
        assert_eq!(kv.reserve(&mut sequence, TokenCount(2)).unwrap(), [Order::Zero]);
        assert_eq!(kv.reserve(&mut sequence, TokenCount(3)).unwrap(), []);
    }
}

#[test]
fn f16_identities_never_alias() {
    let namespace = |(salt, adapter): (Option<&str>, Option<&str>)| Namespace {
        salt: salt.map(Box::from),
        adapter: adapter.map(Box::from),
        ..Namespace::default()
    };
    let parts = [
        (Some("ab"), Some("c")),
        (Some("a"), Some("bc")),
        (Some("x"), None),
        (None, Some("x")),
        (Some(""), None),
        (None, None),
    ];
    let mut namespaces = Vec::from(parts.map(namespace));
    namespaces.push(Namespace { weights: 1, ..Namespace::default() });
    let image = |last| {
        let digest = [1, 2, 3, 4, last].into();
        [MediaSpan { start: TokenCount(9), len: TokenCount(4), digest }]
    };
    let prompt = tokens(0..17);
    for collide in [false, true] {
        let cache = rig::radix(plain(4), Eviction::Lru, collide);
        let mut kv = KvManager::new(rig::pools(64, 0, 0, 0, 0), cache);
        for (hit, media_hit) in [(0, 8), (16, 16)] {
            for namespace in &namespaces {
                assert_eq!(serve(&mut kv, Key { namespace, ..Key::new(&prompt) }), hit);
            }
            for media in &[image(5), image(6)] {
                assert_eq!(serve(&mut kv, Key { media, ..Key::new(&prompt) }), media_hit);
            }
        }
        assert_eq!(serve(&mut kv, Key::new(&tokens(1..18))), 0);
        Books::audit(&kv, []);
    }
}

#[test]
fn f17_nothing_computed_with_old_weights_is_hit() {
    let (mut kv, prompt) = (manager(plain(4), 8), tokens(0..13));
    let (mut running, _) = prefill(&mut kv, 1, Key::new(&prompt[..6]));
    kv.invalidate(None);
    assert_eq!(kv.probe(Key::new(&prompt)), TokenCount(0));
    kv.reserve(&mut running, TokenCount(13)).unwrap();
    kv.commit(&mut running, Key::new(&prompt), TokenCount(13)).unwrap();
    Books::audit(&kv, [&running]);
    kv.release(running).unwrap();

    assert_eq!(free(&kv, PoolId::Full), 8);
    assert_eq!([0; 2].map(|_| serve(&mut kv, Key::new(&prompt))), [0, 12]);
}

#[test]
fn wrong_calls_are_refused_and_change_nothing() {
    let (mut kv, mut other, prompt) = (manager(plain(4), 8), manager(plain(4), 8), tokens(0..12));
    let (mut sequence, _) = prefill(&mut kv, 1, Key::new(&prompt[..6]));
    let (before, key) = (Books::audit(&kv, [&sequence]), Key::new(&prompt));
    let refusals = [
        (kv.advance(&mut sequence, TokenCount(7)).err(), "6 are committed and 6 reserved"),
        (kv.commit(&mut sequence, key, TokenCount(5)).err(), "cannot commit 5 tokens"),
        (kv.commit(&mut sequence, Key::new(&[0]), TokenCount(6)).err(), "with a key of 1"),
        (kv.truncate(&mut sequence, TokenCount(3)).err(), "back to 4 at most"),
        (kv.reserve(&mut sequence, TokenCount(u32::MAX)).err(), "only 6 are available"),
    ];
    for (error, expected) in refusals {
        assert!(error.unwrap().to_string().contains(expected), "{error:?}");
    }
    let foreign = Some(SequenceError::Foreign);
    assert_eq!(other.reserve(&mut sequence, TokenCount(9)).err(), foreign);
    assert_eq!(other.commit(&mut sequence, key, TokenCount(6)).err(), foreign);
    assert_eq!(other.truncate(&mut sequence, TokenCount(5)).err(), foreign);
    let sequence = *other.release(sequence).unwrap_err().0;
    assert_eq!(Books::audit(&kv, [&sequence]), before);
    Books::audit(&other, []);
}

#[test]
fn each_policy_picks_its_own_victim() {
    // Five one-page prompts. The first is the oldest, and the second the least recently used.
    let uses = [(0, 1), (1, 1), (1, 1), (1, 1), (2, 0), (2, 0), (3, 1), (0, 1), (4, 1), (4, 1)];
    let victims = [
        (Eviction::Fifo, [0, 1]),
        (Eviction::Lru, [1, 2]),
        (Eviction::Priority, [2, 1]),
        (Eviction::Lfu, [3, 2]),
        (Eviction::Slru, [3, 1]),
    ];
    for (eviction, victims) in victims {
        let cache = rig::radix(plain(2), eviction, false);
        let mut kv = KvManager::new(rig::pools(6, 0, 0, 0, 0), cache);
        for (token, priority) in uses {
            let (mut sequence, _) = prefill(&mut kv, 1, Key::new(&[token; 3]));
            sequence.set_priority(Some(priority));
            kv.release(sequence).unwrap();
        }
        for (pages, victim) in (2..).zip(victims) {
            assert_eq!(kv.probe(Key::new(&[victim; 3])), TokenCount(2), "{eviction}");
            squeeze(&mut kv, pages);
            assert_eq!(kv.probe(Key::new(&[victim; 3])), TokenCount(0), "{eviction}");
        }
    }
}

#[test]
fn a_split_leaves_both_halves_their_hits() {
    let cache = rig::radix(plain(4), Eviction::Lfu, false);
    let mut kv = KvManager::new(rig::pools(4, 0, 0, 0, 0), cache);
    let (popular, other) = (tokens(0..9), tokens(10..15));
    for prompt in [&popular[..], &popular, &other, &other, &popular[..5]] {
        serve(&mut kv, Key::new(prompt));
    }
    squeeze(&mut kv, 3);
    assert_eq!(kv.probe(Key::new(&popular)), TokenCount(4));
}

#[test]
fn a_split_leaves_both_halves_the_age_of_their_window() {
    // Locking its last window splits each prompt. Were their ages equal, the shorter would go first.
    let (mut kv, old, new) = (windowed(32, 17), tokens(0..9), tokens(10..18));
    serve(&mut kv, Key::new(&old));
    serve(&mut kv, Key::new(&new));
    squeeze(&mut kv, 1);
    assert_eq!([&old, &new].map(|prompt| kv.probe(Key::new(&prompt[..5])).0), [0, 4]);
}
