//! The checks that run no tests.

use std::{collections::BTreeSet, process::Command};

use anyhow::{Result, ensure};

use crate::{
    models, ptx,
    tools::{self, Run},
    workspace::Workspace,
};

type Check = fn(&Workspace) -> Result<()>;

/// Goes on after a failure, so that one run shows everything there is to fix.
pub(crate) fn all(workspace: &Workspace) -> Result<()> {
    let checks: [(&str, Check); 6] = [
        ("fmt", fmt),
        ("clippy", clippy),
        ("doc", doc),
        ("alone", alone),
        ("ptx --check", ptx::check),
        ("python", python),
    ];
    let mut failed = Vec::new();
    for (name, check) in checks {
        if let Err(error) = check(workspace) {
            eprintln!("error: {error:#}");
            failed.push(name);
        }
    }
    ensure!(failed.is_empty(), "these tasks failed: {}", failed.join(", "));
    Ok(())
}

pub(crate) fn fmt(workspace: &Workspace) -> Result<()> {
    tools::rustup_component(workspace, "fmt", "rustfmt")?;
    workspace.cargo("fmt --all --check").run()
}

pub(crate) fn clippy(workspace: &Workspace) -> Result<()> {
    tools::rustup_component(workspace, "clippy", "clippy")?;
    workspace.cargo("clippy --locked --workspace --all-targets -- -D warnings").run()
}

pub(crate) fn doc(workspace: &Workspace) -> Result<()> {
    let mut command = workspace.cargo("doc --locked --workspace --no-deps");
    command.env("RUSTDOCFLAGS", "-D warnings").run()
}

/// One cargo call for each, because a joint build would lend a crate its neighbours' features.
pub(crate) fn alone(workspace: &Workspace) -> Result<()> {
    workspace.packages.iter().filter(|it| it.is_library && it.name != models::ENGINE).try_for_each(
        |package| {
            workspace
                .cargo("build --locked --no-default-features --package")
                .arg(&package.name)
                .run()
        },
    )
}

pub(crate) fn python(workspace: &Workspace) -> Result<()> {
    let scripts = workspace.sources("", "py")?;
    if scripts.is_empty() {
        return Ok(());
    }
    let linters = tools::wheels(workspace, "python", &["ruff==0.17.8", "mypy==2.5.0"])?;
    for args in [&["check"][..], &["format", "--check"]] {
        let mut ruff = Command::new(linters.join("bin/ruff"));
        ruff.current_dir(&workspace.root).args(args).args(&scripts).run()?;
    }
    // Folder by folder, because mypy refuses two scripts of one name.
    let folders: BTreeSet<_> = scripts.iter().map(|script| script.parent()).collect();
    folders.into_iter().try_for_each(|folder| {
        Command::new("python3")
            .env("PYTHONPATH", &linters)
            .env("MYPY_CACHE_DIR", workspace.target.join("mypy-cache"))
            .args(["-m", "mypy", "--disallow-untyped-defs", "--disallow-incomplete-defs"])
            // The scripts import PyTorch and the peers: gigabytes that a lint should not need.
            .args(["--no-site-packages", "--ignore-missing-imports"])
            .args(scripts.iter().filter(|script| script.parent() == folder))
            .run()
    })
}
