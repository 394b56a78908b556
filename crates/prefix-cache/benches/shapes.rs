//! Times the sequence API on trees of awkward shapes, at their usual size and at ten times that.
//! The argument is an eviction policy.

#[path = "../tests/cache/rig.rs"]
#[expect(dead_code, reason = "shared with the tests")]
mod rig;
#[path = "../tests/cache/shapes.rs"]
mod shapes;

use std::time::{Duration, Instant};

use batchloom_prefix_cache::Eviction;

const RUNS: usize = 5;

/// Each operation's least time over the runs, which leaves out what other processes took.
fn measure(
    shape: shapes::Shape,
    eviction: Eviction,
    size: u32,
) -> Vec<(&'static str, Vec<Duration>)> {
    let mut parts = Vec::new();
    for _ in 0..RUNS {
        shape(eviction, size, &mut |name, count, operation| {
            let part = parts.iter().position(|&(known, _)| known == name).unwrap_or_else(|| {
                parts.push((name, vec![Duration::MAX; count]));
                parts.len() - 1
            });
            let mut started = Instant::now();
            for (at, least) in parts[part].1.iter_mut().enumerate() {
                operation(at);
                let ended = Instant::now();
                (*least, started) = ((ended - started).min(*least), ended);
            }
        });
    }
    parts
}

fn mean_and_slowest(times: &[Duration]) -> String {
    let micros = || times.iter().map(|time| time.as_secs_f64() * 1e6);
    let mean = micros().sum::<f64>() / times.len() as f64;
    format!("{mean:12.2}{:12.0}", micros().fold(0.0, f64::max))
}

fn main() {
    let eviction: Eviction = std::env::args().find_map(|arg| arg.parse().ok()).unwrap_or_default();
    let header = ["mean", "slowest", "10x: mean", "slowest"].map(|title| format!("{title:>12}"));
    println!("{:32}{}", format!("{eviction}, µs an operation"), header.concat());
    for (title, shape, size) in shapes::ALL {
        println!("{size} {title}");
        let [usual, large] = [size, 10 * size].map(|size| measure(shape, eviction, size));
        for ((name, usual), (_, large)) in usual.iter().zip(&large) {
            println!("  {name:30}{}{}", mean_and_slowest(usual), mean_and_slowest(large));
        }
    }
}
