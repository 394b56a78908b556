//! The runtime over an engine's own allocator, prefix cache and observer.

mod cache;

use std::{collections::BTreeSet, error::Error, iter, sync::mpsc};

use batchloom_runtime::{
    Bootstrap, Completion, Parts, Progress, Request, RequestId, Settings,
    invariants::{StatsObserver, StepFigures},
    pool_alloc::Allocator,
    sim::{SimOptions, SimWorker},
};

/// Hands out the lowest free ids, which keeps the used part of a pool compact.
#[derive(Debug)]
struct LowestFirst {
    total: u32,
    free: BTreeSet<u32>,
}

impl Allocator for LowestFirst {
    fn total(&self) -> u32 {
        self.total
    }

    fn available(&self) -> u32 {
        self.free.len() as u32
    }

    fn allocate(&mut self, count: u32, ids: &mut Vec<u32>) {
        ids.extend(iter::from_fn(|| self.free.pop_first()).take(count as usize));
    }

    fn free(&mut self, ids: &[u32]) {
        self.free.extend(ids);
    }

    fn list_free(&self, visit: &mut dyn FnMut(&[u32])) {
        self.free.iter().for_each(|&id| visit(&[id]));
    }
}

/// Sends the KV pages in use at each step, as to a metrics thread.
struct PagesInUse(mpsc::Sender<u32>);

impl StatsObserver for PagesInUse {
    fn on_step(&mut self, figures: &StepFigures) {
        let _ = self.0.send(figures.pools[0].used());
    }
}

/// A system prompt of four pages, and a question.
fn prompt(chat: u64) -> Vec<u32> {
    (1..=16).chain([100 + chat as u32; 3]).collect()
}

/// Serves eight chats from twelve pages. Returns their results, and the most pages in use.
fn serve() -> Result<(Vec<Completion>, u32), Box<dyn Error>> {
    let (sender, pages_in_use) = mpsc::channel();
    let parts = Parts::default()
        .allocator(|_pool, total| Box::new(LowestFirst { total, free: (1..=total).collect() }))
        .cache(|layout| Box::new(cache::OnePrompt::new(layout)))
        .observer(PagesInUse(sender));
    let settings = Settings { page_size: 4, capacity: Some(48), ..Settings::default() };
    let worker = SimWorker::new(SimOptions { thorough: true, ..SimOptions::default() });
    let mut engine = Bootstrap::new(&settings).parts(parts).start(|_, _| Ok(worker))?;

    (0..8).try_for_each(|chat| engine.submit(Request::new(RequestId(chat), prompt(chat), 6)))?;
    while engine.step()? != Progress::Idle {}
    let completions = iter::from_fn(|| engine.runtime_mut().take_completion()).collect();
    Ok((completions, pages_in_use.try_iter().max().unwrap_or(0)))
}

fn main() -> Result<(), Box<dyn Error>> {
    let (completions, peak) = serve()?;
    let hits: u32 = completions.iter().map(|chat| chat.hit_tokens.0).sum();
    println!("{} chats, {hits} tokens from the cache, at most {peak} pages", completions.len());
    Ok(())
}

#[test]
fn outputs_are_right_later_chats_hit_and_the_pool_fills() {
    let (completions, peak) = serve().unwrap();
    assert_eq!((completions.len(), peak), (8, 12));
    for chat in completions {
        let expected = batchloom_runtime::sim::expected_output(&prompt(chat.id.0), None);
        assert_eq!(chat.output, Vec::from_iter(expected.take(6)));
        assert_eq!(chat.hit_tokens.0, if chat.id.0 == 0 { 0 } else { 16 });
    }
}
