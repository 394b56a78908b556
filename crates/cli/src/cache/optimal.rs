//! The most hits that any eviction policy could get.
//!
//! A page is hit if it is kept from one prompt that has it to the next, which takes a place in the
//! pool during every prompt between them. Granting these stays in the order in which they end,
//! whenever there is room, grants as many as Belady's rule does. A page's stay contains its
//! parent's, so it is never granted without it.

use std::collections::HashMap;

use batchloom_pool_alloc::{PageCount, PageSize};
use batchloom_prefix_cache::{Layout, Namespace, Token};
use cpu_time::ThreadTime;
use indicatif::ProgressBar;
use rustc_hash::FxHashMap;

use super::{Prompts, Tally};

pub(super) fn bound(
    prompts: &Prompts<'_>,
    fitting: &[usize],
    page: PageSize,
    pages: PageCount,
    progress: &ProgressBar,
) -> Tally {
    let started = ThreadTime::now();
    let mut room =
        Room::new(fitting.iter().map(|&index| pages - page.pages_for(prompts.len(index))));
    let mut history = History { page: page.get(), ..History::default() };
    let mut hit_pages = 0;
    for (now, &index) in fitting.iter().enumerate() {
        let mut allowed = Layout::new(page).hit_limit(prompts.len(index)).0;
        history.visit(prompts, index, now, |before, pages| {
            let kept = room.take((before + 1, now), pages.min(allowed));
            allowed -= kept;
            hit_pages += u64::from(kept);
        });
        progress.inc(1);
    }
    Tally { hit_tokens: hit_pages * u64::from(page.get()), cpu: started.elapsed() }
}

/// Every prefix so far, as a radix tree that makes its tokens up again instead of storing them.
#[derive(Default)]
struct History<'a> {
    page: u32,
    roots: HashMap<&'a Namespace, usize>,
    /// Each run, under its parent's id and its first page.
    runs: FxHashMap<(usize, Box<[Token]>), Run>,
    ids: usize,
    tokens: Vec<Token>,
    known: Vec<Token>,
}

/// Pages that the same prompts have had.
#[derive(Clone, Copy)]
struct Run {
    id: usize,
    /// A prompt that has these pages, and the position at which they end.
    prompt: usize,
    end: usize,
    last_used: usize,
}

impl<'a> History<'a> {
    /// Adds a prompt. Calls `reuse` with the last use and the pages of each run seen before.
    fn visit(
        &mut self,
        prompts: &Prompts<'a>,
        prompt: usize,
        now: usize,
        mut reuse: impl FnMut(usize, u32),
    ) {
        let Self { roots, runs, ids, tokens, known, .. } = self;
        let mut new_id = || {
            *ids += 1;
            *ids
        };
        let page = self.page as usize;
        tokens.clear();
        prompts.write(prompt, 0..prompts.len(prompt).0 / self.page * self.page, tokens);
        let namespace = &prompts.request(prompt).namespace;
        let (mut parent, mut start) = (*roots.entry(namespace).or_insert_with(&mut new_id), 0);
        while start < tokens.len() {
            let edge = (parent, tokens[start..][..page].into());
            let Some(run) = runs.get_mut(&edge) else {
                runs.insert(edge, Run { id: new_id(), prompt, end: tokens.len(), last_used: now });
                return;
            };
            known.clear();
            prompts.write(run.prompt, start as u32..run.end.min(tokens.len() + page) as u32, known);
            let pairs = known.chunks(page).zip(tokens[start..].chunks(page));
            let common = pairs.take_while(|(known, new)| known == new).count();
            reuse(run.last_used, common as u32);

            let (whole, end) = (*run, start + common * page);
            let id = if end < whole.end { new_id() } else { whole.id };
            *run = Run { id, end, last_used: now, ..whole };
            if end < whole.end {
                runs.insert((id, known[end - start..][..page].into()), whole);
            }
            (parent, start) = (id, end);
        }
    }
}

/// The pages still free during each prompt, as a segment tree.
struct Room {
    /// A node's least value, apart from what its ancestors have `taken`.
    least: Vec<u32>,
    taken: Vec<u32>,
}

/// The prompts from the first up to the second.
type Span = (usize, usize);

impl Room {
    fn new(free: impl ExactSizeIterator<Item = PageCount>) -> Self {
        let leaves = free.len().next_power_of_two();
        let mut least = vec![u32::MAX; 2 * leaves];
        least[leaves..].iter_mut().zip(free).for_each(|(least, free)| *least = free.0);
        for node in (1..leaves).rev() {
            least[node] = least[2 * node].min(least[2 * node + 1]);
        }
        Self { taken: vec![0; least.len()], least }
    }

    /// Takes as many of `wanted` pages as are free throughout `span`.
    fn take(&mut self, span: Span, wanted: u32) -> u32 {
        let all = (0, self.least.len() / 2);
        let granted = self.subtract(1, all, span, 0).map_or(wanted, |free| free.min(wanted));
        self.subtract(1, all, span, granted);
        granted
    }

    /// Subtracts `pages` over the part of `span` under `node`, and returns the least left there.
    fn subtract(&mut self, node: usize, (from, to): Span, span: Span, pages: u32) -> Option<u32> {
        if span.1.min(to) <= span.0.max(from) {
            return None;
        }
        if span.0 <= from && to <= span.1 {
            self.taken[node] += pages;
            self.least[node] -= pages;
            return Some(self.least[node]);
        }
        let middle = from.midpoint(to);
        let left = self.subtract(2 * node, (from, middle), span, pages);
        let right = self.subtract(2 * node + 1, (middle, to), span, pages);
        self.least[node] = self.least[2 * node].min(self.least[2 * node + 1]) - self.taken[node];
        left.into_iter().chain(right).min().map(|least| least - self.taken[node])
    }
}
