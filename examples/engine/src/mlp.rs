//! The gated feed-forward network: a dense layer's, or one expert's.

use anyhow::Result;
use candle_core::Tensor;
use candle_nn::ops::swiglu;

#[derive(Debug, Clone)]
pub(crate) struct Mlp {
    /// `[2 * inner, hidden]`: the gate's rows, then the up projection's.
    pub(crate) gate_up: Tensor,
    /// `[hidden, inner]`.
    pub(crate) down: Tensor,
}

impl Mlp {
    pub(crate) fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(swiglu(&x.matmul(&self.gate_up.t()?)?)?.matmul(&self.down.t()?)?)
    }

    /// The same weights in memory of their own. A clone would share it.
    pub(crate) fn copy(&self) -> Result<Self> {
        Ok(Self { gate_up: self.gate_up.force_contiguous()?, down: self.down.force_contiguous()? })
    }
}
