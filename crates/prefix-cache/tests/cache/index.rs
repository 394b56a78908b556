//! What a router knows of the cache: its events, and nothing else.

use std::collections::HashMap;

use batchloom_prefix_cache::{Event, MediaSpan, Namespace, Token};

use crate::rig::hash;

/// What an event says of one page.
pub(crate) fn page(tokens: &[Token], namespace: &Namespace, media: &[MediaSpan]) -> u64 {
    hash((tokens, namespace, media))
}

/// For each hash, its parent's and the [`page`]s from the start of the prompt to it.
#[derive(Debug, Default)]
pub(crate) struct Index(HashMap<u64, (Option<u64>, Vec<u64>)>);

impl Index {
    pub(crate) fn apply(&mut self, event: Event, page_tokens: usize) {
        match event {
            Event::Stored { hashes, mut parent, tokens, namespace, mut media } => {
                assert_eq!(tokens.len(), hashes.len() * page_tokens);
                for (hash, tokens) in hashes.into_iter().zip(tokens.chunks(page_tokens)) {
                    let mut path = parent.map_or(Vec::new(), |parent| self.0[&parent].1.clone());
                    path.push(page(tokens, &namespace, &std::mem::take(&mut media)));
                    assert_eq!(self.0.insert(hash, (parent.replace(hash), path)), None);
                }
            }
            Event::Removed { hashes } => {
                for hash in hashes {
                    self.0.remove(&hash).expect("a page was removed twice, or never stored");
                    assert!(self.0.values().all(|child| child.0 != Some(hash)), "an orphan");
                }
            }
            Event::Cleared => self.0.clear(),
        }
    }

    pub(crate) fn assert_holds(&self, mut expected: Vec<Vec<u64>>) {
        let mut paths: Vec<_> = self.0.values().map(|(_, path)| path.clone()).collect();
        paths.sort();
        expected.sort();
        assert_eq!(paths, expected);
    }
}
