//! Builds the stand-in CUDA driver, and starts programs on it.

use std::{
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{
    tools::Run,
    workspace::{KERNELS, Workspace},
};

const FLAGS: &str = "-std=c++17 -O1 -g -shared -fPIC -pthread -fvisibility=hidden \
                     -Wall -Wextra -Wno-unknown-pragmas";

/// One way of building the stand-in.
pub(crate) struct Flavour {
    pub(crate) name: &'static str,
    flags: &'static str,
    /// The sanitizer's runtime, which must be loaded before anything else.
    runtime: Option<&'static str>,
}

pub(crate) const PLAIN: Flavour = Flavour { name: "plain", flags: "", runtime: None };
pub(crate) const SANITIZED: [Flavour; 2] = [
    Flavour {
        name: "address",
        flags: "-fsanitize=address,undefined -fno-sanitize-recover=all",
        runtime: Some("libasan.so"),
    },
    Flavour { name: "thread", flags: "-fsanitize=thread", runtime: Some("libtsan.so") },
];

fn compiler() -> Command {
    Command::new(env::var_os("CXX").unwrap_or("g++".into()))
}

/// Returns the folder that holds the library, which is rebuilt only when its inputs change.
pub(crate) fn build(workspace: &Workspace, flavour: &Flavour) -> Result<PathBuf> {
    let version = compiler().arg("--version").read().context("the stand-in driver needs g++")?;
    let mut inputs = DefaultHasher::new();
    (version, FLAGS, flavour.flags).hash(&mut inputs);
    for extension in ["cpp", "h", "cu", "cuh"] {
        for source in workspace.sources(KERNELS, extension)? {
            fs::read(source)?.hash(&mut inputs);
        }
    }
    let folder = workspace.target.join("stand-in").join(flavour.name);
    let (receipt, digest) = (folder.join("built"), inputs.finish().to_string());
    if fs::read_to_string(&receipt).is_ok_and(|built| built == digest) {
        return Ok(folder);
    }
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    let library = folder.join("libcuda.so.1");
    compiler()
        .args(FLAGS.split_whitespace().chain(flavour.flags.split_whitespace()))
        .args(workspace.sources(KERNELS, "cpp")?)
        .arg("-o")
        .arg(&library)
        .run()?;
    // cudarc tries this name first. A copy would be loaded as a second driver.
    fs::hard_link(library, folder.join("libcuda.so"))?;
    fs::write(receipt, digest)?;
    Ok(folder)
}

/// A command that runs `program` with the stand-in as its driver.
pub(crate) fn command(workspace: &Workspace, flavour: &Flavour, program: &Path) -> Result<Command> {
    let mut command = Command::new(program);
    command.env("LD_LIBRARY_PATH", build(workspace, flavour)?).env_remove("CUDA_VISIBLE_DEVICES");
    if let Some(runtime) = flavour.runtime {
        let path = compiler().arg(format!("-print-file-name={runtime}")).read()?;
        ensure!(Path::new(path.trim()).is_absolute(), "the C++ compiler has no {runtime}");
        command.env("LD_PRELOAD", path.trim());
    }
    // Rust's code is not instrumented, so its own synchronisation would look like races.
    command.env("TSAN_OPTIONS", "halt_on_error=1:ignore_noninstrumented_modules=1");
    Ok(command)
}
