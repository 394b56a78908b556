//! Runs other projects' code beside ours, through the programs in the folder of `--peers`.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};

use super::{Finished, inputs};
use crate::{flags::Bench, workspace::Workspace};

fn print(work: &str, unit: &str, ours: f64, peer: &str, theirs: f64) {
    println!("{work:44}{ours:10.2} {unit:4}{theirs:12.1} {peer:18}{:8.1}x", theirs / ours);
}

pub(super) fn compare(
    workspace: &Workspace,
    batchloom: &Path,
    folder: &Path,
    args: &Bench,
) -> Result<()> {
    let peers = args.peers.as_deref().context("the peers need --peers")?;
    let trace = args.trace.as_deref().context("the peers need --trace")?;
    let python = args.python.as_deref().unwrap_or(Path::new("python3"));
    let program = |path: &Path, words: &str| {
        let mut command = Command::new(path);
        command.env("PYTHONDONTWRITEBYTECODE", "1").args(words.split_whitespace());
        command
    };
    let script = |python: &Path, name: &str, words: &str| {
        let mut command = program(python, "");
        command.arg(peers.join(name)).args(words.split(' '));
        command
    };
    let bench = |package: &str, name: &str, words: &str| {
        let build = format!("bench --locked --no-run --package batchloom-{package} --bench {name}");
        Finished::of(&mut program(&workspace.executable(&build, name)?, words))
    };
    println!("\n{:44}{:>10}{:>17}", "Beside the peers", "ours", "theirs");

    // Taking turns gives both programs the same share of any disturbance.
    let simulator = args.simulator_python.as_deref().unwrap_or(python);
    let flags = "--backend sglang --block-size 64 --capacity-tokens 4194304";
    let round = || -> Result<_> {
        let ours = Finished::of(program(batchloom, "replay --json").arg(trace))?;
        Ok((ours, Finished::of(script(simulator, "rust/simulate.py", flags).arg(trace))?))
    };
    let (ours, theirs) = (0..6).try_fold(round()?, |best, _| {
        round().map(|next| (best.0.min(next.0), best.1.min(next.1)))
    })?;
    print("replay, CPU time", "ms", ours.cpu_ms, "Dynamo", theirs.cpu_ms);
    print("replay, peak memory", "MiB", ours.peak_mib, "Dynamo", theirs.peak_mib);

    let cache = |trace: &Path, flags: &str| {
        Finished::best_of(
            program(batchloom, &format!("cache --json --eviction adaptive {flags}")).arg(trace),
        )?
        .figure("us_per_request")
    };
    for (page, millions) in [(64, 1), (64, 4), (16, 1), (16, 4)] {
        let mut kvbm = workspace.cargo("run --quiet --release --locked --manifest-path");
        kvbm.arg(fs::canonicalize(peers.join("rust/Cargo.toml"))?)
            .env("CARGO_TARGET_DIR", workspace.target.join("peers"));
        kvbm.arg(fs::canonicalize(trace)?).args([
            page.to_string(),
            (millions << 20).to_string(),
            "lru".into(),
        ]);
        let theirs = Finished::of(&mut kvbm)?.figure("us_per_request")?;
        let ours = cache(trace, &format!("--page-size {page} --capacity {millions}M"))?;
        print(
            &format!("cache a request, page {page}, {millions}M"),
            "µs",
            ours,
            "kvbm-logical",
            theirs,
        );
    }
    let short = folder.join("short.jsonl");
    inputs::write(&short, inputs::fan_out(30_000))?;
    let ours =
        cache(&short, &format!("--page-size 16 --capacity 1M --trace-block {}", inputs::BLOCK))?;
    let theirs = Finished::of(&mut script(
        python,
        "kv_replay.py",
        "--fanout 1 --page-size 16 --peer sglang-rust-native",
    ))?;
    print(
        "cache a short prompt",
        "µs",
        ours,
        "SGLang, in Rust",
        theirs.figure("native_seconds")? * 1e6 / 30_000.0,
    );

    let audits = bench("invariants", "checks", "")?;
    for page in [64, 1] {
        let flags = format!("--version 1.0.1 --row-width 4096 --page-size {page}");
        let theirs =
            Finished::of(&mut script(python, "page_check.py", &flags))?.figure("us_per_check")?;
        let ours = audits.figure_in_text(&format!("shuffled pages of {page},"), " us")?;
        print(&format!("full audit, page {page}"), "µs", ours, "SGLang", theirs);
    }

    for case in ["experts-decode", "experts-prefill", "indexer-decode"] {
        let theirs = Finished::of(&mut script(python, "capture.py", &format!("--case {case}")))?;
        let ours = bench("capturer", "capture", case)?;
        for (work, stages) in [
            ("capture_and_store", ["capture", "scatter"]),
            ("gather_and_encode", ["gather", "encode"]),
        ] {
            let sum = stages
                .iter()
                .map(|stage| theirs.figure(&format!("{stage}_us")))
                .sum::<Result<_>>()?;
            print(
                &format!("{}, {case}", work.replace('_', " ")),
                "µs",
                ours.figure(&format!("{work}_us"))?,
                "SGLang",
                sum,
            );
        }
    }

    let load = folder.join("load.json");
    inputs::write(&load, inputs::expert_load(58))?;
    let theirs = Finished::of(
        script(python, "eplb_peers.py", "run --peers sglang --topology ep72 --load").arg(&load),
    )?;
    let plan = "eplb plan --json --slots 288 --gpus 72 --nodes 9 --out";
    let ours =
        Finished::best_of(program(batchloom, plan).arg(folder.join("plan.json")).arg(&load))?;
    print(
        "eplb plan: our process, their one call",
        "ms",
        ours.cpu_ms,
        "SGLang",
        theirs.figure("cpu_ms")?,
    );
    Ok(())
}
