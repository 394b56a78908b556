//! The `--device` choice: where the page table is audited.

use anyhow::{Context, Result};
use batchloom_runtime::cuda::{CudaError, Device};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum DeviceChoice {
    /// A GPU if there is one, otherwise the CPU
    #[default]
    Auto,
    /// The kernel's CPU twin
    Cpu,
    /// The CUDA kernel, on the first visible GPU
    Cuda,
}

impl DeviceChoice {
    /// Does `work` on the GPU if the choice calls for it. `None` leaves the work to the CPU.
    pub(crate) fn on_gpu<T>(self, work: impl FnOnce(Device) -> Result<T>) -> Result<Option<T>> {
        if self == Self::Cpu {
            return Ok(None);
        }
        match Device::open().map_err(Into::into).and_then(work) {
            Err(error) if self == Self::Auto => {
                // Having no driver is ordinary. A driver that fails is worth a word.
                match error.downcast_ref() {
                    Some(CudaError::NoDriver(_)) => tracing::debug!("using the CPU: {error:#}"),
                    _ => tracing::warn!("using the CPU: {error:#}"),
                }
                Ok(None)
            }
            result => result.map(Some).context("--device cuda failed (--device cpu needs no GPU)"),
        }
    }
}

/// The path that ran, for reports: `cpu`, or `cuda: ` and the GPU's name.
pub(crate) fn describe(device: Option<&Device>) -> String {
    device.map_or("cpu".into(), |device| format!("cuda: {}", device.name()))
}
