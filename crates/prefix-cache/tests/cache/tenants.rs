//! What a tenant can ask of the cache.

use std::time::Duration;

use batchloom_pool_alloc::{PoolId, TokenCount};
use batchloom_prefix_cache::{Event, Holder, Key, Namespace, PinError};

use crate::{
    books::Books,
    rig::{manager, plain, prefill, serve, tokens},
};

const MINUTE: Duration = Duration::from_secs(60);

fn tenant(salt: &str, salt_from: u32) -> Namespace {
    Namespace { salt: Some(salt.into()), salt_from: TokenCount(salt_from), ..Namespace::default() }
}

#[test]
fn a_request_that_does_not_insert_still_hits() {
    let (mut kv, prompt) = (manager(plain(4), 8), tokens(0..17));
    serve(&mut kv, Key::new(&prompt[..8]));
    let mut sequence = kv.match_prefix(1, Key::new(&prompt));
    sequence.set_inserts(false);
    assert_eq!(sequence.committed(), TokenCount(8));
    kv.reserve(&mut sequence, TokenCount(17)).unwrap();
    kv.commit(&mut sequence, Key::new(&prompt), TokenCount(17)).unwrap();
    kv.release(sequence).unwrap();
    assert_eq!(Books::audit(&kv, []).cached(PoolId::Full).count(), 2);
}

#[test]
fn only_whole_pages_before_the_salt_are_shared() {
    let (mut kv, prompt) = (manager(plain(4), 32), tokens(0..17));
    let tenants = [tenant("a", 10), tenant("b", 10), Namespace::default(), tenant("a", 0)];
    let keys = tenants.each_ref().map(|namespace| Key { namespace, ..Key::new(&prompt) });
    assert_eq!(keys.map(|key| serve(&mut kv, key)), [0, 8, 8, 0]);
    assert_eq!(keys.map(|key| serve(&mut kv, key)), [16; 4]);
    let agree = |len| keys.map(|key| key.agrees_with(&keys[0], TokenCount(len)));
    assert_eq!([agree(10), agree(11)], [[true, true, true, false], [true, false, false, false]]);

    kv.invalidate(Some(&tenant("a", 0)));
    assert_eq!(keys.map(|key| kv.probe(key).0), [8, 16, 16, 0]);
    Books::audit(&kv, []);
}

#[test]
fn pages_before_the_salt_still_depend_on_the_weights() {
    let (mut kv, prompt) = (manager(plain(4), 32), tokens(0..17));
    let hits = [("a", 0), ("b", 1), ("c", 1)].map(|(salt, weights)| {
        let namespace = &Namespace { weights, ..tenant(salt, 8) };
        serve(&mut kv, Key { namespace, ..Key::new(&prompt) })
    });
    assert_eq!(hits, [0, 0, 8]);
}

#[test]
fn invalidation_reaches_a_request_that_has_not_come_to_its_salt() {
    let (mut kv, prompt, namespace) = (manager(plain(4), 32), tokens(0..17), tenant("a", 8));
    let key = Key { namespace: &namespace, ..Key::new(&prompt) };
    let (mut running, _) = prefill(&mut kv, 1, Key { tokens: &prompt[..4], ..key });
    kv.invalidate(Some(&namespace));
    kv.reserve(&mut running, TokenCount(17)).unwrap();
    kv.commit(&mut running, key, TokenCount(17)).unwrap();
    assert_eq!(kv.probe(key), TokenCount(8));
    kv.release(running).unwrap();
    assert_eq!(Books::audit(&kv, []).cached(PoolId::Full).count(), 2);
}

#[test]
fn a_pin_outlasts_pressure_until_it_expires() {
    let (mut kv, prompt) = (manager(plain(4), 8), tokens(0..9));
    assert_eq!(kv.pin(7, Key::new(&prompt), MINUTE), Err(PinError::NotCached));
    serve(&mut kv, Key::new(&prompt));
    assert_eq!(kv.pin(7, Key::new(&prompt[..8]), MINUTE), Ok(TokenCount(8)));
    let mut holders = Vec::new();
    kv.list(&mut |_, holder, ids| holders.push((holder, ids.len())));
    assert!(holders.contains(&(Holder::Pin(7), 2)), "{holders:?}");

    for (now, first, hit) in [(MINUTE / 2, 100, 8), (MINUTE, 200, 0)] {
        kv.expire_pins(now);
        for start in [first, first + 50] {
            serve(&mut kv, Key::new(&tokens(start..start + 24)));
        }
        assert_eq!(kv.probe(Key::new(&prompt)), TokenCount(hit));
        Books::audit(&kv, []);
    }
}

#[test]
fn pins_stay_within_their_cap_and_shared_pages_count_once() {
    let (mut kv, prompt) = (manager(plain(4), 8), tokens(0..12));
    serve(&mut kv, Key::new(&prompt));
    for id in 0..5 {
        assert_eq!(kv.pin(id, Key::new(&prompt[..8]), MINUTE), Ok(TokenCount(8)));
    }
    let before = Books::audit(&kv, []);
    let refusal = kv.pin(0, Key::new(&prompt), MINUTE * 2).unwrap_err();
    assert_eq!(refusal.to_string(), "pins would hold 3 KV pages, but may hold 2");
    assert_eq!((Books::audit(&kv, []), kv.next_pin()), (before, Some((0, MINUTE))));
    assert_eq!([kv.unpin(0), kv.unpin(0)], [true, false]);
}

#[test]
fn page_hashes_depend_on_the_content_and_not_on_the_cache() {
    let stored = |namespace: &Namespace, chunk: usize| {
        let (mut kv, prompt) = (manager(plain(4), 8), tokens(0..12));
        assert!(kv.start_events());
        for end in [chunk, 12] {
            serve(&mut kv, Key { namespace, ..Key::new(&prompt[..end]) });
        }
        let hashes = kv.take_events().into_iter().flat_map(|event| match event {
            Event::Stored { hashes, .. } => hashes,
            _ => Vec::new(),
        });
        <[u64; 3]>::try_from(hashes.collect::<Vec<_>>()).unwrap()
    };
    let shared = stored(&Namespace::default(), 4);
    assert_eq!(stored(&Namespace::default(), 12), shared);
    for (salt_from, expected) in [(0, [false; 3]), (4, [true, false, false])] {
        let salted = stored(&tenant("a", salt_from), 8);
        assert_eq!(salted.map(|hash| shared.contains(&hash)), expected);
    }
}
