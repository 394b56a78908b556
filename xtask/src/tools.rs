//! Runs other programs, and installs those that a task lacks.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::workspace::Workspace;

/// Running a command, where any exit status but 0 is an error.
pub(crate) trait Run {
    /// Shows the command, and lets it print.
    fn run(&mut self) -> Result<()>;
    /// Returns its standard output.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        eprintln!("$ {}", describe(self));
        self.stdout(Stdio::inherit()).read().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("cannot start `{}`", describe(self)))?;
        ensure!(output.status.success(), "`{}` failed ({})", describe(self), output.status);
        Ok(String::from_utf8(output.stdout)?)
    }
}

fn describe(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

/// Adds a toolchain component, unless its cargo subcommand works already.
pub(crate) fn rustup_component(workspace: &Workspace, subcommand: &str, name: &str) -> Result<()> {
    if workspace.cargo(subcommand).arg("--version").read().is_ok() {
        return Ok(());
    }
    Command::new("rustup").args(["component", "add", name]).run()
}

/// Installs pinned Python packages into a folder of their own, unless they are there.
pub(crate) fn wheels(workspace: &Workspace, name: &str, pip_args: &[&str]) -> Result<PathBuf> {
    let folder = workspace.target.join("tools").join(name);
    // Written last, so that an interrupted install or a changed pin starts afresh.
    let receipt = folder.join("installed");
    let wanted = pip_args.join(" ");
    if !fs::read_to_string(&receipt).is_ok_and(|installed| installed == wanted) {
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        Command::new("python3")
            .args(["-m", "pip", "install", "--quiet", "--target"])
            .arg(&folder)
            .args(pip_args)
            .run()
            .context("this task needs Python 3 with pip")?;
        fs::write(receipt, wanted)?;
    }
    Ok(folder)
}
