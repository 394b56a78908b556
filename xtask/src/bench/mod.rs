//! Times the libraries, the command, and if they are at hand, the peers.

mod command;
mod inputs;
mod peers;

use std::{
    io::Read,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use wait4::Wait4;

use crate::{flags::Bench, tools::Run, workspace::Workspace};

const PARTS: [&str; 3] = ["libraries", "command", "peers"];

pub(crate) fn run(workspace: &Workspace, args: &Bench) -> Result<()> {
    ensure!(
        args.part.as_deref().is_none_or(|part| PARTS.contains(&part)),
        "the parts are {}",
        PARTS.join(", ")
    );
    let wants = |part| args.part.as_deref().is_none_or(|wanted| wanted == part);
    if wants("libraries") {
        let libraries = workspace.packages.iter().filter(|it| it.is_published && it.is_library);
        let mut bench =
            workspace.cargo("bench --locked --features batchloom-runtime/cuda --bench *");
        bench.args(libraries.flat_map(|it| ["--package", &it.name])).run()?;
    }
    let batchloom =
        workspace.executable("build --locked --release --package batchloom", "batchloom")?;
    let folder = tempfile::tempdir()?;
    if wants("command") {
        command::time(&batchloom, folder.path(), args.trace.as_deref())?;
    }
    if wants("peers") && (args.peers.is_some() || args.part.is_some()) {
        peers::compare(workspace, &batchloom, folder.path(), args)?;
    }
    Ok(())
}

/// What a process printed, and what it cost.
struct Finished {
    stdout: String,
    cpu_ms: f64,
    peak_mib: f64,
}

impl Finished {
    fn of(command: &mut Command) -> Result<Self> {
        let mut child = command
            .stdout(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot start {command:?}"))?;
        let mut stdout = String::new();
        child.stdout.take().context("no pipe")?.read_to_string(&mut stdout)?;
        let end = child.wait4()?;
        ensure!(end.status.success(), "{command:?} failed ({})", end.status);
        let cpu_ms = (end.rusage.utime + end.rusage.stime).as_secs_f64() * 1e3;
        Ok(Self { stdout, cpu_ms, peak_mib: end.rusage.maxrss as f64 / f64::from(1 << 20) })
    }

    /// The cheapest of three runs, since other programs can only add to a run's time.
    fn best_of(command: &mut Command) -> Result<Self> {
        (0..2).try_fold(Self::of(command)?, |best, _| Ok(best.min(Self::of(command)?)))
    }

    fn min(self, other: Self) -> Self {
        if self.cpu_ms <= other.cpu_ms { self } else { other }
    }

    /// The number under `key`, in the first JSON line that has one.
    fn figure(&self, key: &str) -> Result<f64> {
        let mut lines = self.stdout.lines().filter_map(|line| line.parse::<Value>().ok());
        lines
            .find_map(|line| line[key].as_f64())
            .with_context(|| format!("no `{key}` in {}", self.stdout))
    }

    /// The number before `unit`, in the first line of text that has `label`.
    fn figure_in_text(&self, label: &str, unit: &str) -> Result<f64> {
        let line = self.stdout.lines().find(|line| line.contains(label));
        let word = line.and_then(|line| line.split_once(unit)?.0.split_whitespace().last());
        word.and_then(|word| word.parse().ok()).with_context(|| format!("no time for `{label}`"))
    }
}
