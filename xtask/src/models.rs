//! The example engine's tests, which are too slow to build for `test`, and its runs of real models.

use std::path::{self, Path};

use anyhow::{Result, ensure};

use crate::{tools::Run, workspace::Workspace};

pub(crate) const ENGINE: &str = "batchloom-engine";

/// Runs the tests on tiny models, then each set of references that the folder has.
pub(crate) fn check(workspace: &Workspace, folder: Option<&Path>, dense_only: bool) -> Result<()> {
    let own = workspace.package(ENGINE)?.folder.join("references");
    let folder = path::absolute(folder.unwrap_or(&own))?;
    let wanted = if dense_only { &["dense"][..] } else { &["dense", "moe"] };
    let sets: Vec<_> =
        wanted.iter().filter(|set| folder.join(format!("{set}.json")).exists()).collect();
    ensure!(!sets.is_empty(), "{} has no {}.json", folder.display(), wanted.join(".json or "));

    let test = format!("test --locked --profile engine --package {ENGINE}");
    workspace.cargo(&test).run()?;
    sets.into_iter().try_for_each(|set| {
        let mut command = workspace.cargo(&format!("{test} -- --ignored --nocapture real::{set}"));
        command.env("BATCHLOOM_REFERENCES", &folder).run()
    })
}
