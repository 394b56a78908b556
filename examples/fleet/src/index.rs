//! Dynamo's index, fed the bytes that a publisher would send.

use anyhow::{Context, Result};
use batchloom_kv_events::cache_salt;
use batchloom_runtime::prefix_cache::{Namespace, Token};
use dynamo_kv_router::{
    RadixTree,
    protocols::{BlockHashOptions, WorkerWithDpRank, compute_block_hash_for_seq},
    zmq_wire::{ZmqEventNormalizer, decode_event_batch},
};

pub(crate) struct Index {
    tree: RadixTree,
    normalizer: ZmqEventNormalizer,
    page_tokens: u32,
    workers: usize,
    events: u64,
}

fn id(worker: usize) -> WorkerWithDpRank {
    WorkerWithDpRank::new(worker as u64, 0)
}

impl Index {
    pub(crate) fn new(page_tokens: u32, workers: usize) -> Self {
        let normalizer = ZmqEventNormalizer::new(page_tokens);
        Self { tree: RadixTree::new(), normalizer, page_tokens, workers, events: 0 }
    }

    /// Fails on any event that Dynamo would drop or could not place.
    pub(crate) fn apply(&mut self, worker: usize, payload: &[u8]) -> Result<()> {
        for raw in decode_event_batch(payload)?.events {
            self.events += 1;
            let event = self.normalizer.normalize(raw, self.events, id(worker));
            let event = event.and_then(|it| it.into_router_event());
            self.tree.apply_event(event.context("Dynamo dropped an event")?)?;
        }
        Ok(())
    }

    /// How many leading pages of `tokens` each worker has.
    pub(crate) fn overlaps(&self, tokens: &[Token], namespace: &Namespace) -> Vec<u32> {
        let salt = cache_salt(namespace);
        let options = BlockHashOptions {
            lora_name: namespace.adapter.as_deref(),
            cache_namespace: salt.as_deref(),
            ..BlockHashOptions::default()
        };
        let hashes = compute_block_hash_for_seq(tokens, self.page_tokens, options);
        let scores = self.tree.find_matches(hashes, false).scores;
        (0..self.workers).map(|worker| scores.get(&id(worker)).copied().unwrap_or(0)).collect()
    }
}
