//! The capturer through its public API.

mod creation;
mod hidden;
mod model;
mod requests;
mod steps;
mod wire;

use batchloom_capturer::{Capturer, Config, Layout};

fn create(config: Config) -> Capturer {
    Capturer::new(config).unwrap().unwrap()
}

/// Eight pages of four slots after the padding page, and one layer choosing one of 256 experts.
fn small() -> Config {
    Config::new(Layout::routed_experts(1, [0], 1, 256).unwrap(), 36, 4, 16)
}

/// Runs a whole step of a model with one layer and k = 1.
fn run(capturer: &mut Capturer, slots: impl IntoIterator<Item = u32>, ids: &[i32]) {
    let step = capturer.begin(&Vec::from_iter(slots)).unwrap();
    capturer.capture(0, ids, 1).unwrap();
    capturer.commit(step).unwrap();
}

fn missing(positions: std::ops::Range<usize>) -> batchloom_capturer::ReadError {
    batchloom_capturer::ReadError::Missing { positions: vec![positions] }
}
