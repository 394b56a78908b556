//! Tests of the sequence API, from outside the crate.

mod adaptive;
mod books;
mod device;
mod engine;
mod index;
mod memory;
mod model;
mod modes;
mod rig;
mod scenarios;
mod shapes;
mod tenants;
mod workloads;
