//! Trees of awkward shapes, at any size. The benchmark times them.

use batchloom_pool_alloc::TokenCount;
use batchloom_prefix_cache::{Eviction, Key, KvManager, Namespace, Token};

use crate::rig;

/// Is given a name, a count, and the operation to run with each index below that count.
pub(crate) type Runner<'a> = dyn FnMut(&'static str, usize, &mut dyn FnMut(usize)) + 'a;
pub(crate) type Shape = fn(Eviction, u32, &mut Runner<'_>);

/// Each with its usual size.
pub(crate) const ALL: [(&str, Shape, u32); 4] = [
    ("short prompts", short_prompts, 30_000),
    ("tokens in one prompt", long_prompt, 1 << 20),
    ("leaves under one node", wide, 100_000),
    ("nodes in one chain", deep, 100_000),
];

fn manager(page: u32, pages: u32, eviction: Eviction) -> KvManager {
    KvManager::new(rig::pools(pages, 0, 0, 0, 0), rig::radix(rig::plain(page), eviction, false))
}

fn serve(kv: &mut KvManager, prompt: &[Token], least_hit: u32) {
    assert!(rig::serve(kv, Key::new(prompt)) >= least_hit);
}

/// Unevenly popular system prompts, each followed by text of its own.
fn short_prompts(eviction: Eviction, count: u32, run: &mut Runner<'_>) {
    let draw = |index: u32, which: u8| rig::hash((index, which)) as u32;
    let prompt = |index| {
        let tenant = (draw(index, 0) % 1024).min(draw(index, 1) % 1024);
        let text = |piece: u32, len| (0..len).map(move |offset| piece << 8 | offset);
        let own = text(1024 + index, 16 + draw(index, 2) % 128);
        rig::tokens(text(tenant, 64 + tenant % 128).chain(own))
    };
    let prompts = Vec::from_iter((0..count).map(prompt));
    let [mut quiet, mut reporting] = [(); 2].map(|()| manager(16, count * 35 / 16, eviction));
    run("serve one", prompts.len(), &mut |at| serve(&mut quiet, &prompts[at], 0));
    reporting.start_events();
    run("the same, with events", prompts.len(), &mut |at| {
        serve(&mut reporting, &prompts[at], 0);
        reporting.take_events();
    });
}

fn long_prompt(eviction: Eviction, len: u32, run: &mut Runner<'_>) {
    let mut kv = manager(16, len / 16 * 3 / 2, eviction);
    let [first, second] = [0, len].map(|from| rig::tokens(from..from + len));
    run("insert it", 1, &mut |_| serve(&mut kv, &first, 0));
    run("hit it", 1, &mut |_| serve(&mut kv, &first, len - 16));
    run("split it near the top", 100, &mut |at| serve(&mut kv, &first[..at * 16 + 17], 16));
    run("evict half for another", 1, &mut |_| serve(&mut kv, &second, 0));
}

fn wide(eviction: Eviction, count: u32, run: &mut Runner<'_>) {
    let mut kv = manager(16, count + 2, eviction);
    let mut prompt = [u32::MAX; 33];
    let mut leaf = |kv: &mut KvManager, at: usize, least_hit| {
        prompt[16..].fill(at as u32);
        serve(kv, &prompt, least_hit);
    };
    let count = count as usize;
    run("insert one", count, &mut |at| leaf(&mut kv, at, 0));
    run("hit one", count, &mut |at| leaf(&mut kv, at, 32));
    run("evict one and insert one", count, &mut |at| leaf(&mut kv, count + at, 16));
    let tenant = Namespace { salt: Some("tenant".into()), ..Namespace::default() };
    rig::serve(&mut kv, Key { namespace: &tenant, ..Key::new(&[0; 17]) });
    run("invalidate another tenant", 1, &mut |_| kv.invalidate(Some(&tenant)));
    run("invalidate all", 1, &mut |_| kv.invalidate(None));
}

fn deep(eviction: Eviction, depth: u32, run: &mut Runner<'_>) {
    let mut kv = manager(1, depth, eviction);
    let [first, second] = [0, depth].map(|from| rig::tokens(from..from + depth));
    let key = Key::new(&first);
    let mut sequence = kv.match_prefix(0, key);
    run("add one", first.len(), &mut |at| {
        let len = TokenCount(at as u32 + 1);
        kv.reserve(&mut sequence, len).expect("the pool holds the chain");
        kv.commit(&mut sequence, key, len).expect("it was reserved");
    });
    kv.release(sequence).expect("it is this manager's");
    run("hit all", 1, &mut |_| serve(&mut kv, &first, depth - 1));
    run("evict all", 1, &mut |_| serve(&mut kv, &second, 0));
}
