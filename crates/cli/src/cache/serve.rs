//! Serves prompts one at a time through the sequence API, with no scheduler and no output.

use anyhow::Result;
use batchloom_pool_alloc::{PageCount, PageSize, TokenCount};
use batchloom_prefix_cache::{Eviction, Key, KvManager, Layout, Pools, RadixCache};
use cpu_time::ThreadTime;
use indicatif::ProgressBar;

use super::{Prompts, Tally};

/// Reading the clock is a system call, so short prompts are timed in groups of this many tokens.
const GROUP_TOKENS: usize = 32 << 10;

/// Serves the prompts in `fitting`. Making up their tokens is not timed.
pub(super) fn all(
    prompts: &Prompts<'_>,
    mut fitting: &[usize],
    page: PageSize,
    pages: PageCount,
    eviction: Eviction,
    progress: &ProgressBar,
) -> Result<Tally> {
    let cache = RadixCache::new(Layout::new(page), eviction.policy());
    let mut kv = KvManager::new(Pools::new(pages), Box::new(cache));
    let mut tally = Tally::default();
    let (mut tokens, mut group) = (Vec::new(), Vec::new());
    while !fitting.is_empty() {
        tokens.clear();
        while tokens.len() < GROUP_TOKENS
            && let Some(&index) = fitting.split_off_first()
        {
            let start = tokens.len();
            prompts.write(index, 0..prompts.len(index).0, &mut tokens);
            group.push((prompts.request(index), start..tokens.len()));
        }
        progress.inc(group.len() as u64);

        let started = ThreadTime::now();
        for (request, positions) in group.drain(..) {
            let key = Key { namespace: &request.namespace, ..Key::new(&tokens[positions]) };
            let len = TokenCount::of(key.tokens);
            let mut sequence = kv.match_prefix(request.line as u64, key);
            sequence.set_priority(request.priority);
            tally.hit_tokens += u64::from(sequence.committed().0);
            kv.reserve(&mut sequence, len)?;
            kv.commit(&mut sequence, key, len)?;
            kv.release(sequence)?;
        }
        tally.cpu += started.elapsed();
    }
    Ok(tally)
}
