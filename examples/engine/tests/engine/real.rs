//! Real models. `cargo xtask models` runs these.

use std::{env, path::PathBuf};

use anyhow::Result;

use crate::{references::References, scenarios};

fn check(set: &str) -> Result<()> {
    let folder = env::var_os("BATCHLOOM_REFERENCES").map_or("references".into(), PathBuf::from);
    scenarios::run_all(&References::read(&folder, set)?)
}

#[test]
#[ignore = "downloads a model"]
fn dense() -> Result<()> {
    check("dense")
}

#[test]
#[ignore = "downloads a model"]
fn moe() -> Result<()> {
    check("moe")
}
