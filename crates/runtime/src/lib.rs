//! The runtime of an LLM inference engine's control plane.

pub mod ownership;
