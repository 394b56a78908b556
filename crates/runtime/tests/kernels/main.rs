//! The kernels and their CPU twins. This binary is also run under sanitizers and on real GPUs.

mod state;
mod twin;
