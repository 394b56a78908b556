//! Tests of the sequence API, from outside the crate.

mod books;
mod device;
mod engine;
mod model;
mod rig;
mod scenarios;
