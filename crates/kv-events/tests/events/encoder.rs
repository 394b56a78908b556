use std::collections::HashSet;

use batchloom_kv_events::{Encoder, Form, cache_salt};
use batchloom_pool_alloc::TokenCount;
use batchloom_prefix_cache::{Event, MediaSpan, Namespace};
use serde_json::{Value, json};

use crate::{events_of, removed, stored, stored_in};

fn namespace(salt: Option<&str>, adapter: Option<&str>, weights: u64) -> Namespace {
    let (salt, adapter) = (salt.map(Into::into), adapter.map(Into::into));
    Namespace { salt, adapter, weights, ..Namespace::default() }
}

#[test]
fn each_form_has_the_fields_of_its_peers() {
    let map = json!([
        {
            "type": "BlockStored", "block_hashes": [5, -1], "parent_block_hash": null,
            "token_ids": [5, 5, u32::MAX, u32::MAX], "block_size": 2, "lora_id": null,
            "medium": "GPU", "lora_name": null, "cache_salt": null,
        },
        { "type": "BlockRemoved", "block_hashes": [-1], "medium": "GPU" },
        { "type": "AllBlocksCleared" },
    ]);
    let array = json!([
        ["BlockStored", [5, -1], null, [5, 5, u32::MAX, u32::MAX], 2, null, "GPU"],
        ["BlockRemoved", [-1], "GPU"],
        ["AllBlocksCleared"],
    ]);
    for (form, expected) in [(Form::Map, map), (Form::Array, array)] {
        let events = vec![stored(None, &[5, u64::MAX]), removed(&[u64::MAX]), Event::Cleared];
        let payload = Encoder::new(form, 3).encode(events).unwrap();
        let (seconds, events, rank): (f64, Value, u32) = rmp_serde::from_slice(&payload).unwrap();
        assert_eq!((events, rank), (expected, 3));
        assert!(seconds > 1e9);
    }
}

#[test]
fn no_two_namespaces_look_alike() {
    let salts = [None, Some(""), Some("a"), Some("weights:1:"), Some("weights:1:a")];
    for (form, published) in [(Form::Map, 4 * 2 * 2), (Form::Array, 1)] {
        let mut labels = HashSet::new();
        for salt in salts {
            for adapter in [None, Some(""), Some("a")] {
                for weights in [0, 1] {
                    let namespace = namespace(salt, adapter, weights);
                    let event = stored_in(namespace.clone(), None, &[1]);
                    let Some(payload) = Encoder::new(form, 0).encode(vec![event]) else { continue };
                    let event = &events_of(&payload)[0];
                    assert_eq!(event["cache_salt"], json!(cache_salt(&namespace)));
                    assert_eq!(event["lora_name"], json!(adapter));
                    assert!(labels.insert((cache_salt(&namespace), adapter)));
                }
            }
        }
        assert_eq!(labels.len(), published);
    }
}

#[test]
fn nothing_is_said_of_a_page_with_media_or_of_what_continues_it() {
    let mut image = stored(Some(1), &[2]);
    if let Event::Stored { media, .. } = &mut image {
        media.push(MediaSpan { start: TokenCount(2), len: TokenCount(2), digest: [9].into() });
    }
    let mut encoder = Encoder::new(Form::Map, 0);
    assert!(encoder.encode(vec![stored(None, &[1])]).is_some());
    assert_eq!(encoder.encode(vec![image, stored(Some(2), &[3, 4]), removed(&[4])]), None);
    let payload = encoder.encode(vec![removed(&[3, 2, 1])]).unwrap();
    assert_eq!(events_of(&payload)[0]["block_hashes"], json!([1]));
}

#[test]
fn a_snapshot_has_what_is_left_with_parents_first() {
    let mut encoder = Encoder::new(Form::Array, 0);
    encoder.encode(vec![stored(None, &[50]), Event::Cleared, stored(None, &[9, 8, 7, 6, 5])]);
    encoder.encode(vec![stored(Some(9), &[1]), stored(Some(8), &[2]), removed(&[5, 6, 7, 1])]);
    let expected = json!([
        ["AllBlocksCleared"],
        ["BlockStored", [9, 8], null, [9, 9, 8, 8], 2, null, "GPU"],
        ["BlockStored", [2], 8, [2, 2], 2, null, "GPU"],
    ]);
    assert_eq!(json!(events_of(&encoder.snapshot())), expected);
}

#[test]
fn pages_that_differ_only_in_the_next_token_are_one_until_the_last_goes() {
    let mut twin = stored(None, &[1, 4]);
    if let Event::Stored { hashes, .. } = &mut twin {
        hashes[0] = 3;
    }
    let events = vec![stored(None, &[1, 2]), twin, removed(&[2, 1]), removed(&[4, 3])];
    let expected = json!([
        ["BlockStored", [1, 2], null, [1, 1, 2, 2], 2, null, "GPU"],
        ["BlockStored", [4], 1, [4, 4], 2, null, "GPU"],
        ["BlockRemoved", [2], "GPU"],
        ["BlockRemoved", [4, 1], "GPU"],
    ]);
    assert_eq!(json!(events_of(&Encoder::new(Form::Array, 0).encode(events).unwrap())), expected);
}
