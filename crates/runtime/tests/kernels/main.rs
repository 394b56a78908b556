//! The kernels and their CPU twins. This binary is also run under sanitizers and on real GPUs.

#[cfg(feature = "cuda")]
mod device;
mod state;
mod twin;
