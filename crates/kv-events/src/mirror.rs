//! A copy of what subscribers have been told, so that telling it again does not involve the cache.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::wire::Run;

#[derive(Debug, Default)]
pub(crate) struct Mirror {
    /// In the order of storing, which puts a parent before its children.
    runs: BTreeMap<u64, Run>,
    run_of_page: FxHashMap<i64, u64>,
    runs_stored: u64,
}

impl Mirror {
    pub(crate) fn contains(&self, hash: i64) -> bool {
        self.run_of_page.contains_key(&hash)
    }

    pub(crate) fn runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.values()
    }

    pub(crate) fn store(&mut self, run: Run) {
        self.runs_stored += 1;
        self.run_of_page.extend(run.hashes.iter().map(|&hash| (hash, self.runs_stored)));
        self.runs.insert(self.runs_stored, run);
    }

    /// Says whether the page was there. It ends its run, since no page goes before its children.
    pub(crate) fn remove(&mut self, hash: i64) -> bool {
        let Some(key) = self.run_of_page.remove(&hash) else { return false };
        let Some(run) = self.runs.get_mut(&key) else { return true };
        run.hashes.pop();
        run.tokens.truncate(run.hashes.len() * run.page_tokens);
        if run.hashes.is_empty() {
            self.runs.remove(&key);
        } else if run.tokens.len() < run.tokens.capacity() / 2 {
            // Otherwise a hot first page would keep the memory of a long prompt.
            run.tokens.shrink_to_fit();
            run.hashes.shrink_to_fit();
        }
        true
    }
}
