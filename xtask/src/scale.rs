//! The tests and lints of what needs libzmq, Dynamo's router or MPI, which `test` leaves out.

use std::process::Command;

use anyhow::{Context, Result};

use crate::{
    tools::{self, Run},
    workspace::Workspace,
};

/// Every call takes the same packages and features, so that libzmq is compiled once.
const PACKAGES: &str = "--locked --all-features --package batchloom --package batchloom-kv-events \
    --package batchloom-fleet --package batchloom-ranks";
/// The `mpi` crate makes its bindings with libclang.
const DEBIAN_PACKAGES: [&str; 3] = ["libopenmpi-dev", "openmpi-bin", "libclang-dev"];

pub(crate) fn check(workspace: &Workspace) -> Result<()> {
    install_mpi().with_context(|| format!("install {}", DEBIAN_PACKAGES.join(", ")))?;
    tools::rustup_component(workspace, "clippy", "clippy")?;
    let cargo = |task: &str, args: &str| workspace.cargo(&format!("{task} {PACKAGES} {args}"));
    cargo("test", "--test events --test mpirun --bin batchloom-fleet").run()?;
    cargo("test", "--test cli exports::").run()?;
    cargo("test", "--doc").run()?;
    cargo("clippy", "--all-targets -- -D warnings").run()?;
    cargo("doc", "--no-deps").env("RUSTDOCFLAGS", "-D warnings").run()
}

/// Where there is no dpkg, the user's own MPI has to do.
fn install_mpi() -> Result<()> {
    match Command::new("dpkg").arg("--status").args(DEBIAN_PACKAGES).output() {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(_) => {}
        Err(_) => return Command::new("mpicc").arg("--version").read().map(drop),
    }
    let is_root = Command::new("id").arg("-u").read()?.trim() == "0";
    let apt = |args: &str| {
        let mut command = Command::new(if is_root { "env" } else { "sudo" });
        command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]).args(args.split(' '));
        command
    };
    apt("update").run()?;
    apt("install --yes --no-install-recommends").args(DEBIAN_PACKAGES).run()
}
