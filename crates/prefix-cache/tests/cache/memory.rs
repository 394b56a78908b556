//! What the cache takes from the heap.

use batchloom_prefix_cache::{Eviction, Key, KvManager};

use crate::{
    rig, shapes,
    workloads::{self, Author},
};

#[test]
fn memory_grows_no_faster_than_the_tree() {
    for (name, shape, size) in shapes::ALL {
        let [small, large] = [size / 128, size / 16].map(|size| {
            let run = &mut |_, count, operation: &mut dyn FnMut(_)| (0..count).for_each(operation);
            allocation_counter::measure(|| shape(Eviction::default(), size, run)).bytes_max
        });
        assert!(large <= small * 9, "8 times the {name}: from {small} to {large} bytes");
    }
}

#[test]
fn the_adaptive_policy_adds_less_than_a_quarter() {
    let prompts = workloads::named("chats")(&mut Author::new(1, 1), 300);
    let [lru, adaptive] = [Eviction::Lru, Eviction::Adaptive].map(|eviction| {
        let (mut kv, mut tokens) = (None, Vec::with_capacity(1 << 20));
        let serve_all = || {
            let cache = rig::radix(rig::plain(64), eviction, false);
            let kv = kv.insert(KvManager::new(rig::pools((256 << 10) / 64, 0, 0, 0, 0), cache));
            for prompt in &prompts {
                workloads::write(prompt, &mut tokens);
                rig::serve(kv, Key::new(&tokens));
            }
        };
        allocation_counter::measure(serve_all).bytes_current
    });
    assert!((lru + 1..lru * 5 / 4).contains(&adaptive), "{adaptive} bytes beside {lru}");
}
