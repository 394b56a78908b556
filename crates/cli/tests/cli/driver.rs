//! Runs the command on the stand-in CUDA driver.

use std::{env, process::Command};

/// For `#[ignore]`d tests in a module called `stand_in`, which `cargo xtask test` runs.
pub(crate) fn on_stand_in() -> Command {
    let folder = env::var_os("BATCHLOOM_STAND_IN")
        .expect("BATCHLOOM_STAND_IN must name the folder that `cargo xtask stand-in` prints");
    let mut command = Command::new(env!("CARGO_BIN_EXE_batchloom"));
    command.env("LD_LIBRARY_PATH", folder).env_remove("CUDA_VISIBLE_DEVICES");
    command
}
