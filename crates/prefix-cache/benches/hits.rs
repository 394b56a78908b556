//! Hit tokens of the adaptive policy over LRU's, on generated workloads. The argument is a seed.

#[path = "../tests/cache/rig.rs"]
#[expect(dead_code, reason = "shared with the tests")]
mod rig;
#[path = "../tests/cache/workloads.rs"]
#[expect(dead_code, reason = "shared with the tests")]
mod workloads;

use batchloom_prefix_cache::{Eviction, Key, KvManager};

const PAGE: u32 = 64;
const REQUESTS: usize = 12_000;

fn main() {
    let seed = std::env::args().find_map(|arg| arg.parse().ok()).unwrap_or(1);
    let capacities: [u32; 9] = std::array::from_fn(|doublings| 256 << 10 << doublings);
    let header = capacities.map(|tokens| format!("{:>7}K", tokens >> 10));
    println!("{:20}{}", format!("seed {seed}"), header.concat());
    for (name, workload) in workloads::ALL {
        let prompts = workload(&mut workloads::Author::new(seed, 1), REQUESTS);
        let gains = capacities.map(|capacity| {
            let [lru, adaptive] = [Eviction::Lru, Eviction::Adaptive].map(|eviction| {
                let cache = rig::radix(rig::plain(PAGE), eviction, false);
                let mut kv = KvManager::new(rig::pools(capacity / PAGE, 0, 0, 0, 0), cache);
                let mut tokens = Vec::new();
                let hits = prompts.iter().map(|prompt| {
                    workloads::write(prompt, &mut tokens);
                    f64::from(rig::serve(&mut kv, Key::new(&tokens)))
                });
                hits.sum::<f64>()
            });
            format!("{:8.3}", adaptive / lru)
        });
        println!("{name:20}{}", gains.concat());
    }
}
