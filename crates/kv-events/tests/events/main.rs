//! Tests of the payloads, the endpoints and the publisher. `examples/fleet` feeds Dynamo's index.

mod encoder;
mod endpoint;
#[cfg(feature = "zmq")]
mod publisher;

use batchloom_prefix_cache::{Event, Namespace};
use serde_json::Value;

/// Pages of two tokens, which are both the page's hash.
fn stored_in(namespace: Namespace, parent: Option<u64>, hashes: &[u64]) -> Event {
    let tokens = hashes.iter().flat_map(|&hash| [hash as u32; 2]).collect();
    Event::Stored { hashes: hashes.into(), parent, tokens, namespace, media: Vec::new() }
}

fn stored(parent: Option<u64>, hashes: &[u64]) -> Event {
    stored_in(Namespace::default(), parent, hashes)
}

fn removed(hashes: &[u64]) -> Event {
    Event::Removed { hashes: hashes.into() }
}

fn events_of(payload: &[u8]) -> Vec<Value> {
    rmp_serde::from_slice::<(f64, _, u32)>(payload).unwrap().1
}
