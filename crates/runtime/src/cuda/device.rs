//! Finds the driver and a GPU, and keeps the stream that all work goes on.

use std::{error::Error, ffi::c_void, sync::Arc};

use cudarc::driver::{CudaContext, CudaStream, sys};

use super::{CudaError, Result};

const DRIVER: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
/// With 256 threads a block, this leaves each thread 64 registers.
const BLOCKS_PER_MULTIPROCESSOR: u32 = 4;

/// A GPU and one stream on it. Clones share the stream.
#[derive(Debug, Clone)]
pub struct Device {
    pub(super) stream: Arc<CudaStream>,
    /// A grid that fills the GPU once.
    pub(super) blocks: u32,
    name: Arc<str>,
}

impl Device {
    /// Opens the first visible GPU, with a new stream. Without a driver this is an error.
    pub fn open() -> Result<Self> {
        Self::open_nth(0)
    }

    /// Opens the GPU with this ordinal, with a new stream.
    pub fn open_nth(ordinal: u16) -> Result<Self> {
        Self::new(primary_context(ordinal)?.new_stream()?)
    }

    /// Queues all work on an engine's own `CUstream`, which it goes on owning.
    ///
    /// # Safety
    /// `stream` must be null, for the default stream, or belong to the primary context of GPU
    /// `ordinal`. It must outlive this device, its clones and everything made from them.
    pub unsafe fn on_stream(ordinal: u16, stream: *mut c_void) -> Result<Self> {
        let context = primary_context(ordinal)?;
        // SAFETY: the caller vouches for the stream.
        Self::new(unsafe { context.wrap_borrowed_stream(stream.cast()) })
    }

    fn new(stream: Arc<CudaStream>) -> Result<Self> {
        let context = stream.context();
        let multiprocessors =
            context.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let blocks = multiprocessors.unsigned_abs() * BLOCKS_PER_MULTIPROCESSOR;
        Ok(Self { name: context.name()?.into(), blocks, stream })
    }

    /// The same GPU, with a stream that is not ordered against this one.
    pub(super) fn with_new_stream(&self) -> Result<Self> {
        Ok(Self { stream: self.stream.context().new_stream()?, ..self.clone() })
    }

    /// The GPU's name, as the driver gives it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The `CUstream`, for ordering other work against it. It lives as long as this device.
    pub fn raw_stream(&self) -> *mut c_void {
        self.stream.cu_stream().cast()
    }

    /// Waits for everything on the stream.
    pub fn synchronize(&self) -> Result<()> {
        Ok(self.stream.synchronize()?)
    }

    pub(super) fn refuse_capture(&self) -> Result<()> {
        match self.stream.capture_status()? {
            sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => Ok(()),
            _ => Err(CudaError::Capturing),
        }
    }
}

fn primary_context(ordinal: u16) -> Result<Arc<CudaContext>> {
    // cudarc panics when it finds no library, so look first.
    // SAFETY: the driver's initialisers have no preconditions.
    let _driver = unsafe { libloading::Library::new(DRIVER) }
        .map_err(|error| CudaError::NoDriver(error.source().unwrap_or(&error).to_string()))?;
    // It also panics on an entry point that an old driver lacks.
    let mut version = 0;
    // SAFETY: the call writes one integer, and may come before `cuInit`.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    if version < 12_000 {
        let found = format!("{}.{}", version / 1000, version % 1000 / 10);
        return Err(CudaError::TooOld { needed: "a driver for CUDA 12.0", found });
    }
    let context = CudaContext::new(ordinal.into())?;
    let (major, minor) = context.compute_capability()?;
    if major < 8 {
        let found = format!("{major}.{minor}");
        return Err(CudaError::TooOld { needed: "compute capability 8.0", found });
    }
    // cudarc's own events would break graph capture. This handle is ours alone.
    // SAFETY: we order streams, and guard `Pinned` memory, with events of our own.
    unsafe { context.disable_event_tracking() };
    Ok(context)
}
