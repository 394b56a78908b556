//! Checks that what would be published installs and runs outside the checkout.

use std::{collections::BTreeSet, fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    tools::Run,
    workspace::{self, Package, Workspace},
};

const COMMAND: &str = "batchloom";

pub(crate) fn check(workspace: &Workspace) -> Result<()> {
    let published: Vec<_> = workspace.packages.iter().filter(|it| it.is_published).collect();
    // Outside the checkout, so that neither its manifest nor its cargo settings apply.
    let scratch = tempfile::tempdir()?;
    let scratch = scratch.path();
    let outside = |args: &str| {
        let mut command = workspace::cargo();
        command.current_dir(scratch).args(args.split(' '));
        command.env("CARGO_TARGET_DIR", workspace.target.join("outside"));
        command.env("CARGO_PROFILE_DEV_DEBUG", "false");
        command
    };

    // The builds below verify each package.
    let mut package = workspace.cargo("package --locked --no-verify --allow-dirty --target-dir");
    package.arg(scratch).args(published.iter().flat_map(|it| ["--package", &it.name])).run()?;
    let mut patches = Vec::new();
    for package in &published {
        let (archive, folder) =
            (format!("package/{}-{}.crate", package.name, package.version), &package.name);
        fs::create_dir(scratch.join(folder))?;
        Command::new("tar")
            .current_dir(scratch)
            .args(["-xmzf", &archive, "--strip-components=1", "-C", folder])
            .run()?;
        if package.is_library {
            patches
                .push(format!("--config=patch.crates-io.{folder}.path={:?}", scratch.join(folder)));
        }
    }
    outside(&format!("install --quiet --debug --locked --root from-packages --path {COMMAND}"))
        .args(&patches)
        .run()?;
    replays(&scratch.join("from-packages"))?;

    // A repository of its own has the uncommitted changes too.
    let git = |args: &str| {
        let mut command = Command::new("git");
        command.current_dir(&workspace.root).env("GIT_DIR", scratch.join("repository"));
        command.env("GIT_WORK_TREE", &workspace.root).args(args.split(' ')).run()
    };
    git("init --quiet")?;
    git("add --all")?;
    git(
        "-c user.name=xtask -c user.email= -c commit.gpgsign=false commit --quiet --message=check",
    )?;
    let url = format!("--git=file://{}", scratch.join("repository").display());
    outside(&format!("install --quiet --debug --locked --root from-git {COMMAND}"))
        .arg(url)
        .run()?;
    replays(&scratch.join("from-git"))?;

    let readme = fs::read_to_string(workspace.root.join("README.md"))?;
    for Package { name, version, .. } in published.iter().copied().filter(|it| it.is_library) {
        let user = scratch.join("user");
        fs::create_dir_all(user.join("src"))?;
        let manifest = format!(
            "[package]\nname = 'user'\nedition = '2024'\n[dependencies]\n{name} = '{version}'\n"
        );
        fs::write(user.join("Cargo.toml"), manifest)?;
        fs::write(user.join("src/lib.rs"), format!("pub use {}::*;\n", name.replace('-', "_")))?;
        fs::copy(workspace.root.join("Cargo.lock"), user.join("Cargo.lock"))?;
        outside("build --quiet --manifest-path user/Cargo.toml").args(&patches).run()?;

        let count = dependencies(workspace, name)?;
        let row = readme.lines().find(|line| line.starts_with(&format!("| [`{name}`]")));
        let is_stated = row.is_some_and(|row| row.ends_with(&format!("| {count} |")));
        ensure!(is_stated, "README.md must say that {name} has {count} dependencies");
    }
    Ok(())
}

/// Runs the installed command on its built-in workload.
fn replays(root: &Path) -> Result<()> {
    let mut command = Command::new(root.join("bin").join(COMMAND));
    let report: Value = command.current_dir(root).arg("--json").read()?.parse()?;
    let finished = report["finished"].as_u64().context("the report has no `finished`")?;
    ensure!(
        finished > 0 && report["requests"] == finished,
        "the installed command reported {report}"
    );
    Ok(())
}

/// The other crates that a package links with its default features. Macro crates are not linked.
fn dependencies(workspace: &Workspace, name: &str) -> Result<usize> {
    let mut tree =
        workspace.cargo("tree --locked --edges normal,no-proc-macro --prefix none --package");
    let tree = tree.arg(name).read()?;
    let crates: BTreeSet<_> =
        tree.lines().skip(1).map(|line| line.trim_end_matches(" (*)")).collect();
    Ok(crates.len())
}
