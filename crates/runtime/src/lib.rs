//! The runtime of an LLM inference engine's control plane.

#[cfg(feature = "cuda")]
pub mod cuda;
pub mod ownership;
