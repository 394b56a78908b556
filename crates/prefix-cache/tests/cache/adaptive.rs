//! The adaptive policy against LRU, on small copies of the benchmark's workloads.

use std::num::NonZeroU32;

use batchloom_prefix_cache::{Eviction, Key, KvManager, Layout};

use crate::{
    books::Books,
    rig,
    workloads::{self, Author, Prompt},
};

const SHRINK: u32 = 64;
const PAGE: u32 = 8;

/// Hit tokens, and the books at the end.
fn run(
    prompts: &[Prompt],
    layout: Layout,
    pages: u32,
    eviction: Eviction,
    collide: bool,
) -> (u32, Books) {
    let pools = rig::pools(pages, pages / 2, pages / 16, 0, 0);
    let mut kv = KvManager::new(pools, rig::radix(layout, eviction, collide));
    let mut tokens = Vec::new();
    let hits = prompts.iter().map(|prompt| {
        workloads::write(prompt, &mut tokens);
        rig::serve(&mut kv, Key::new(&tokens))
    });
    (hits.sum(), Books::audit(&kv, []))
}

fn prompts(name: &str) -> Vec<Prompt> {
    workloads::named(name)(&mut Author::new(1, SHRINK), 4000)
}

fn gain(prompts: &[Prompt], layout: Layout, capacity: u32) -> f64 {
    let hits = |eviction| run(prompts, layout, capacity / SHRINK / PAGE, eviction, false).0;
    f64::from(hits(Eviction::default()) + 1) / f64::from(hits(Eviction::Lru) + 1)
}

#[test]
fn it_keeps_up_with_lru_on_every_workload() {
    for (name, _) in workloads::ALL {
        let prompts = prompts(name);
        for capacity in [512 << 10, 4 << 20] {
            let gain = gain(&prompts[..prompts.len().min(4000)], rig::plain(PAGE), capacity);
            assert!(gain >= 0.98, "{name} at {capacity}: {gain}");
        }
    }
}

#[test]
fn it_beats_lru_in_every_layout() {
    let prompts = prompts("shared documents");
    for window in [None, NonZeroU32::new(64)] {
        for states in [None, Some(rig::states(1, 1, false))] {
            let layout = Layout { window, states, ..rig::plain(PAGE) };
            let gain = gain(&prompts, layout, 512 << 10);
            assert!(gain >= 1.2, "{layout:?}: {gain}");
        }
    }
}

#[test]
fn it_remembers_prefixes_that_it_has_evicted() {
    // Under LRU no document is ever hit, so the tree alone never learns that one comes back.
    assert!(gain(&prompts("cycle"), rig::plain(PAGE), 1 << 20) > 100.0);
}

#[test]
fn a_short_remnant_does_not_keep_its_path_cached() {
    // Each document is asked about twice, and is dead after that. The first question hangs off it,
    // in the class of documents that are about to come back.
    let mut prompts = prompts("twice, then never");
    for (question, prompt) in (1 << 20..).zip(&mut prompts) {
        *prompt = vec![(prompt[0].0, 1024), (question, 16)];
    }
    let gain = gain(&prompts, rig::plain(PAGE), 8 << 20);
    assert!(gain >= 1.08, "{gain}");
}

#[test]
fn f19_what_it_learns_does_not_depend_on_the_hasher() {
    let prompts = prompts("mixture");
    let outcome = |eviction, collide| run(&prompts, rig::plain(PAGE), 1024, eviction, collide);
    let learned = outcome(Eviction::Adaptive, false);
    assert_eq!(learned, outcome(Eviction::Adaptive, true));
    assert!(learned.0 > outcome(Eviction::Lru, false).0);
}
