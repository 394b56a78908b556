//! Times the command as a process: each job at a usual size and at ten times that, and each mode.

use std::{fs, path::Path, process::Command};

use anyhow::Result;

use super::{Finished, inputs};

/// What the size counts, the input, its usual size, and the arguments, in which `N` is the size.
type Job = (&'static str, fn(u64) -> inputs::Input, u64, &'static str);

const JOBS: [Job; 10] = [
    ("chat requests, replay", inputs::chats, 3000, "replay in"),
    ("chat requests, cache", inputs::chats, 3000, "cache in --capacity 1M --eviction adaptive"),
    ("session turns", inputs::sessions, 3000, "replay in"),
    ("tokens in one prompt", inputs::long_prompt, 1 << 20, "replay in --capacity 16M"),
    ("leaves under one node", inputs::leaves, 10_000, "replay in --capacity 16M"),
    ("waiting under lpm", inputs::leaves, 10_000, "replay in --queue lpm"),
    ("running", inputs::crowd, 410, "replay in --max-running N"),
    (
        "layers to plan",
        inputs::expert_load,
        50,
        "eplb plan in --slots 288 --gpus 32 --nodes 4 --out plan.json",
    ),
    (
        "times 3 rows to decode",
        inputs::response,
        1000,
        "topk decode in --layers 58 --k 8 --out rows.npy",
    ),
    ("as the graph cap", |_| Box::new(std::iter::empty()), 512, "policy buckets N"),
];

const MODES: [&str; 16] = [
    "",
    "--audit-every 0",
    "--queue lpm --capacity 1M",
    "--capacity 256K",
    "--page-size 16",
    "--page-size 1",
    "--window 4096",
    "--state-slots 1024",
    "--int8-checkpoints",
    "--unified",
    "--unified --window 4096",
    "--draft-tokens 3",
    "--dcp 4 --capacity 1M",
    "--remote-prefill",
    "--capture experts",
    "--capture indexer",
];

/// The process, and for a replay, its control plane.
fn costs(run: &Finished) -> String {
    let process = format!("{:8.0} ms {:5.0} MiB", run.cpu_ms, run.peak_mib);
    match ["control_us_per_step", "slowest_step_us", "steps"].map(|key| run.figure(key)) {
        [Ok(mean), Ok(slowest), Ok(steps)] => {
            format!(
                "{process}   control plane {:6.0} ms, a step {mean:6.1} µs, slowest {slowest:6.0}",
                mean * steps / 1e3
            )
        }
        _ => process,
    }
}

pub(super) fn time(batchloom: &Path, folder: &Path, trace: Option<&Path>) -> Result<()> {
    let run = |args: &str| {
        let mut command = Command::new(batchloom);
        // Only a replay's report is read, and another's can be too large to hold.
        command.args(args.starts_with("replay").then_some("--json"));
        Finished::best_of(command.current_dir(folder).args(args.split_whitespace()))
    };
    let block = format!("--trace-block {}", inputs::BLOCK);
    println!("\nThe command: CPU time and peak memory, best of three");
    for (counted, input, usual, args) in JOBS {
        let block =
            if args.starts_with("replay") || args.starts_with("cache") { &block } else { "" };
        for size in [usual, 10 * usual] {
            inputs::write(&folder.join("in"), input(size))?;
            let finished = run(&format!("{} {block}", args.replace('N', &size.to_string())))?;
            println!("{size:9} {counted:26}{}", costs(&finished));
        }
    }

    let block = match trace {
        Some(path) => fs::copy(path, folder.join("in")).map(|_| ""),
        None => inputs::write(&folder.join("in"), inputs::chats(12_000)).map(|()| &*block),
    }?;
    println!("\nEach mode, on {}", trace.map_or("generated chats".into(), Path::to_string_lossy));
    for mode in MODES {
        let name = if mode.is_empty() { "plain" } else { mode };
        println!("{name:36}{}", costs(&run(&format!("replay in {block} {mode}"))?));
    }
    for page in [64, 1] {
        run(&format!(
            "replay in {block} --page-size {page} --snapshot state.json --snapshot-at 1000"
        ))?;
        println!(
            "{:36}{}",
            format!("audit of a snapshot at page {page}"),
            costs(&run("audit state.json")?)
        );
    }
    Ok(())
}
