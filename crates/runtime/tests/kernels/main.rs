//! The kernels and their CPU twins. This binary is also run under sanitizers and on real GPUs.

#[cfg(feature = "cuda")]
mod capture;
#[cfg(feature = "cuda")]
mod device;
#[cfg(feature = "cuda")]
mod engine;
mod state;
mod twin;
