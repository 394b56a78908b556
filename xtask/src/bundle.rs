//! Makes the folder that is carried to a machine with a GPU.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::workspace::{KERNELS, Workspace};

const MAX_BYTES: u64 = 30_000_000;
const RUNTIME: &str = "--locked --release --package batchloom-runtime --features cuda";

pub(crate) fn make(workspace: &Workspace) -> Result<()> {
    let executables = [
        ("batchloom", "build --locked --release --package batchloom".into(), "batchloom"),
        ("kernel-tests", format!("test {RUNTIME} --no-run --test kernels"), "kernels"),
        ("ownership-bench", format!("build {RUNTIME} --bench ownership"), "ownership"),
        ("capture-bench", format!("build {RUNTIME} --bench capture"), "capture"),
    ];
    let mut files = Vec::new();
    for (name, build, target) in executables {
        files.push((name.into(), workspace.executable(&build, target)?));
    }
    for entry in fs::read_dir(workspace.root.join(KERNELS).join("bundle"))? {
        let entry = entry?;
        if entry.file_type()?.is_file() {
            files.push((entry.file_name(), entry.path()));
        }
    }

    let bundle = workspace.target.join("gpu-bundle");
    if bundle.exists() {
        fs::remove_dir_all(&bundle)?;
    }
    fs::create_dir_all(&bundle)?;
    let mut bytes = 0;
    for (name, source) in files {
        bytes += fs::copy(&source, bundle.join(name))
            .with_context(|| format!("cannot copy {}", source.display()))?;
    }
    ensure!(bytes < MAX_BYTES, "the bundle has {bytes} bytes, over the limit of {MAX_BYTES}");
    let megabytes = bytes as f64 / 1e6;
    println!("Copy {} ({megabytes:.1} MB) to a GPU machine and start ./run", bundle.display());
    Ok(())
}
