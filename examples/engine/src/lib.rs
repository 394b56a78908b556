//! A small inference engine on candle, built on batchloom's public APIs alone.
//!
//! `server.rs` starts the runtime, and `worker.rs` is what the runtime drives. Read those first.

mod attention;
mod config;
mod experts;
mod files;
mod mlp;
mod model;
mod sampler;
mod server;
mod text;
mod weights;
mod worker;

pub use files::Files;
pub use sampler::Sampler;
pub use server::{Checkpoint, Reply, Server, cpu_settings};
pub use text::{Message, Tokenizer};
pub use worker::Counters;
