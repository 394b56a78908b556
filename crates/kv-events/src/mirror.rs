//! A copy of what subscribers have been told, so that telling it again does not involve the cache.

use std::{collections::BTreeMap, hash::BuildHasher};

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::wire::Run;

#[derive(Debug)]
struct Page {
    run: u64,
    content: u64,
    /// The cache's pages that this one stands for.
    holders: u32,
}

/// With draft tokens, a cache keeps twins: pages that differ only in the token after them. A router
/// cannot tell those apart, so the first is published for all, until the last has gone.
#[derive(Debug, Default)]
pub(crate) struct Mirror {
    /// In the order of storing, which puts a parent before its children.
    runs: BTreeMap<u64, Run>,
    runs_stored: u64,
    pages: FxHashMap<i64, Page>,
    by_content: FxHashMap<u64, i64>,
    first_twins: FxHashMap<i64, i64>,
}

/// All that a router sees of one of a run's pages.
fn content(run: &Run, index: usize) -> u64 {
    let parent = index.checked_sub(1).map(|before| run.hashes[before]).or(run.parent);
    let tokens = &run.tokens[index * run.page_tokens..][..run.page_tokens];
    FxBuildHasher.hash_one((parent, &run.salt, &run.adapter, tokens))
}

impl Mirror {
    pub(crate) fn runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.values()
    }

    /// Returns what there is to publish of `run`: nothing if its parent was not published.
    pub(crate) fn store(&mut self, mut run: Run) -> Option<&Run> {
        if let Some(parent) = &mut run.parent {
            *parent = self.first_twins.get(parent).copied().unwrap_or(*parent);
            self.pages.get(parent)?;
        }
        // Twins have different tokens after them, so only a run's first page can be one.
        if let Some(&first) = self.by_content.get(&content(&run, 0)) {
            self.pages.get_mut(&first)?.holders += 1;
            self.first_twins.insert(run.hashes.remove(0), first);
            run.tokens.drain(..run.page_tokens);
            run.parent = Some(first);
            run.hashes.first()?;
        }
        self.runs_stored += 1;
        for (index, &hash) in run.hashes.iter().enumerate() {
            let content = content(&run, index);
            self.by_content.insert(content, hash);
            self.pages.insert(hash, Page { run: self.runs_stored, content, holders: 1 });
        }
        Some(self.runs.entry(self.runs_stored).or_insert(run))
    }

    /// Returns the published page that has gone with this one, if any has.
    pub(crate) fn remove(&mut self, hash: i64) -> Option<i64> {
        let hash = self.first_twins.remove(&hash).unwrap_or(hash);
        let page = self.pages.get_mut(&hash)?;
        page.holders -= 1;
        if page.holders > 0 {
            return None;
        }
        let page = self.pages.remove(&hash)?;
        self.by_content.remove(&page.content);
        // It ends its run, since no page goes before its children.
        let run = self.runs.get_mut(&page.run)?;
        run.hashes.pop();
        run.tokens.truncate(run.hashes.len() * run.page_tokens);
        if run.hashes.is_empty() {
            self.runs.remove(&page.run);
        } else if run.tokens.len() < run.tokens.capacity() / 2 {
            // Otherwise a hot first page would keep the memory of a long prompt.
            run.tokens.shrink_to_fit();
            run.hashes.shrink_to_fit();
        }
        Some(hash)
    }
}
