//! What cargo knows about the workspace, so that no task keeps a list of crates.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::tools::Run;

/// The CUDA sources and their PTX, relative to the root.
pub(crate) const KERNELS: &str = "crates/runtime/kernels";

pub(crate) struct Workspace {
    pub(crate) root: PathBuf,
    /// Cargo's build folder, which also takes whatever a task installs.
    pub(crate) target: PathBuf,
    pub(crate) packages: Vec<Package>,
}

pub(crate) struct Package {
    pub(crate) name: String,
    pub(crate) folder: PathBuf,
    pub(crate) version: String,
    pub(crate) is_library: bool,
    pub(crate) is_published: bool,
}

impl Workspace {
    pub(crate) fn discover() -> Result<Self> {
        let json = cargo().args(["metadata", "--no-deps", "--format-version=1"]).read()?;
        let metadata: Value = serde_json::from_str(&json)?;
        let package = |package: &Value| {
            let mut kinds = items(&package["targets"]).flat_map(|target| items(&target["kind"]));
            Ok(Package {
                name: text(package, "name")?.into(),
                folder: text(package, "manifest_path")?.trim_end_matches("Cargo.toml").into(),
                version: text(package, "version")?.into(),
                is_published: package["publish"].is_null(),
                is_library: kinds.any(|kind| kind == "lib"),
            })
        };
        Ok(Self {
            root: text(&metadata, "workspace_root")?.into(),
            target: text(&metadata, "target_directory")?.into(),
            packages: items(&metadata["packages"]).map(package).collect::<Result<_>>()?,
        })
    }

    /// Cargo at the root, with `args` split at spaces.
    pub(crate) fn cargo(&self, args: &str) -> Command {
        let mut command = cargo();
        command.current_dir(&self.root).args(args.split(' '));
        command
    }

    /// Builds with the cargo command `args`, and returns the executable of the target `name`.
    pub(crate) fn executable(&self, args: &str, name: &str) -> Result<PathBuf> {
        let messages = self.cargo(args).arg("--message-format=json-render-diagnostics").read()?;
        let mut messages = messages.lines().filter_map(|line| line.parse::<Value>().ok());
        let built = |message: &Value| {
            message["target"]["name"] == name && message["executable"].is_string()
        };
        let message = messages.find(built).with_context(|| format!("cargo built no `{name}`"))?;
        text(&message, "executable").map(PathBuf::from)
    }

    /// Finds a package by its name or its folder's.
    pub(crate) fn package(&self, name: &str) -> Result<&Package> {
        let named = |package: &&Package| package.name == name || package.folder.ends_with(name);
        self.packages.iter().find(named).with_context(|| {
            let names: Vec<_> = self.packages.iter().map(|package| &*package.name).collect();
            format!("no package is called {name}; there are {}", names.join(", "))
        })
    }

    /// The source files below `folder` with this extension, sorted.
    pub(crate) fn sources(
        &self,
        folder: impl AsRef<Path>,
        extension: &str,
    ) -> Result<Vec<PathBuf>> {
        let mut found = Vec::new();
        let mut folders = vec![self.root.join(folder)];
        while let Some(folder) = folders.pop() {
            let entries = fs::read_dir(&folder)
                .with_context(|| format!("cannot list {}", folder.display()))?;
            for entry in entries {
                let entry = entry?;
                let (path, name) = (entry.path(), entry.file_name());
                let hidden = name.as_encoded_bytes().starts_with(b".");
                let generated = name == "target" || path.join("pyvenv.cfg").exists();
                if entry.file_type()?.is_dir() && !hidden && !generated {
                    folders.push(path);
                } else if path.extension().is_some_and(|actual| actual == extension) {
                    found.push(path);
                }
            }
        }
        found.sort();
        Ok(found)
    }
}

pub(crate) fn cargo() -> Command {
    Command::new(env::var_os("CARGO").unwrap_or("cargo".into()))
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

fn text<'a>(object: &'a Value, key: &str) -> Result<&'a str> {
    object[key].as_str().with_context(|| format!("cargo did not report `{key}`"))
}
