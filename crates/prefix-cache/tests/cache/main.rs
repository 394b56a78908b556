//! Tests of the sequence API, from outside the crate.

mod adaptive;
mod books;
mod device;
mod engine;
mod index;
mod model;
mod rig;
mod scenarios;
mod tenants;
mod workloads;
