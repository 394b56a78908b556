//! The checks and the watchdog through their public interface.

mod checker;
mod engine;
mod faults;
mod model;
mod snapshot;
mod watchdog;
