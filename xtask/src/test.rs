//! The test suite, and its property tests at greater length.

use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};

use crate::{
    stand_in,
    tools::Run,
    workspace::{KERNELS, Workspace},
};

/// Every call takes the same packages and features, so that nothing is built twice. The command and
/// the tests turn on each light feature. What takes minutes to build is left to `models` and `scale`.
const TEST: &str = "test --locked --workspace --exclude batchloom-engine --exclude batchloom-fleet";
/// A case costs a hundred times more on the stand-in than on the twin.
const SANITIZED_CASES: u32 = 64;

pub(crate) fn all(workspace: &Workspace) -> Result<()> {
    workspace.cargo(TEST).run()?;
    // Tests in a module called `stand_in` start programs with this folder in LD_LIBRARY_PATH.
    let driver = stand_in::build(workspace, &stand_in::PLAIN)?;
    let mut command = workspace.cargo(&format!("{TEST} --tests --quiet -- --ignored stand_in::"));
    command.env("BATCHLOOM_STAND_IN", driver).run()?;
    kernels(workspace, TEST, SANITIZED_CASES, None)
}

pub(crate) fn kernels_alone(workspace: &Workspace) -> Result<()> {
    let test = "test --locked --package batchloom-runtime --features cuda";
    kernels(workspace, test, SANITIZED_CASES, None)
}

/// Runs the tests that need a driver. Plain `cargo test` lists them as ignored.
fn kernels(workspace: &Workspace, test: &str, cases: u32, seed: Option<u64>) -> Result<()> {
    let tests = workspace.executable(&format!("{test} --test kernels --no-run"), "kernels")?;
    stand_in::SANITIZED.iter().try_for_each(|flavour| {
        eprintln!("kernels on the stand-in driver, under the {} sanitizer", flavour.name);
        stand_in::command(workspace, flavour, &tests)?
            .arg("--ignored")
            .env("PROPTEST_CASES", cases.to_string())
            .envs(seed.map(|seed| ("PROPTEST_RNG_SEED", seed.to_string())))
            .run()
    })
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
    let package = package.map(|name| workspace.package(name)).transpose()?;
    let test = match package {
        Some(package) => &format!("test --locked --all-features --package {}", package.name),
        None => TEST,
    };
    let repeat = || format!("repeat with --cases {cases} --seed {seed}");
    eprintln!("{cases} cases for each property, seed {seed}");
    workspace.cargo(test).arg("--tests").envs(settings).run().with_context(repeat)?;
    if package.is_none_or(|package| workspace.root.join(KERNELS).starts_with(&package.folder)) {
        kernels(workspace, test, cases.div_ceil(10), Some(seed)).with_context(repeat)?;
    }
    Ok(())
}

pub(crate) fn simulation(
    workspace: &Workspace,
    seeds: Option<u32>,
    from: Option<u64>,
) -> Result<()> {
    let test = "test --locked --profile simulate --package batchloom-runtime --test runtime";
    workspace
        .cargo(&format!("{test} simulation:: -- --nocapture"))
        .env("PROPTEST_CASES", seeds.unwrap_or(100_000).to_string())
        .env("PROPTEST_RNG_SEED", from.unwrap_or(1).to_string())
        .run()
}
