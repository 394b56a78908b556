//! The test suite, and its property tests at greater length.

use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};

use crate::{tools::Run, workspace::Workspace};

pub(crate) fn all(workspace: &Workspace) -> Result<()> {
    workspace.cargo("test --locked --workspace --all-features").run()
}

pub(crate) fn properties(
    workspace: &Workspace,
    package: Option<&str>,
    cases: Option<u32>,
    seed: Option<u64>,
) -> Result<()> {
    let cases = cases.unwrap_or(10_000);
    ensure!(cases > 0, "--cases must be at least 1");
    let seed = seed.unwrap_or(UNIX_EPOCH.elapsed()?.as_secs());
    let settings = [("PROPTEST_CASES", cases.to_string()), ("PROPTEST_RNG_SEED", seed.to_string())];
    let mut command = workspace.cargo("test --locked --all-features --tests");
    match package {
        Some(name) => command.args(["--package", &workspace.package(name)?.name]),
        None => command.arg("--workspace"),
    };
    eprintln!("{cases} cases for each property, seed {seed}");
    command
        .envs(settings)
        .run()
        .with_context(|| format!("repeat with --cases {cases} --seed {seed}"))
}
