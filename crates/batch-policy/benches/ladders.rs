//! CPU time of bucket lookup and of fitting.

use std::hint::black_box;

use batchloom_batch_policy::{Ladder, MAX_BUCKET, PolicyError};
use cpu_time::ThreadTime;

fn main() -> Result<(), PolicyError> {
    const LOOKUPS: u32 = 10_000_000;
    for cap in [256, 8192, MAX_BUCKET] {
        let default = Ladder::decode(cap)?;
        let start = ThreadTime::now();
        for at in 0..LOOKUPS {
            black_box(default.bucket(black_box(at.wrapping_mul(7919) & (cap - 1))));
        }
        let lookup = start.elapsed().as_secs_f64() * 1e9 / f64::from(LOOKUPS);

        // Every size occurs, which is the most work.
        let steps_by_size: Vec<_> =
            (0..=u64::from(cap)).map(|size| 1 + size * size % 1009).collect();
        let graphs = default.sizes().len() as u32;
        let start = ThreadTime::now();
        black_box(Ladder::fitted(&steps_by_size, graphs, cap)?);
        println!(
            "cap {cap}: lookup {lookup:.1} ns, fitting {graphs} graphs {:.2?}",
            start.elapsed()
        );
    }
    Ok(())
}
