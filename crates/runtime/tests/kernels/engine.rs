//! What the tests of every kernel need of an engine.
#![expect(unsafe_code, reason = "an engine holds raw CUDA handles")]

use std::sync::Arc;

use batchloom_runtime::cuda::Device;
use cudarc::driver::{CudaContext, CudaGraph, CudaStream, result, sys};

/// The stand-in's count of the times that this thread waited. A real driver has none.
pub(crate) fn host_waits() -> Option<u64> {
    // SAFETY: the driver is loaded already, and this is the function's signature.
    unsafe {
        let driver = libloading::Library::new("libcuda.so.1").unwrap();
        driver.get::<extern "C" fn() -> u64>("standInHostWaits").ok().map(|waits| waits())
    }
}

/// An engine with a stream of its own, and the runtime's device on that stream.
pub(crate) struct Engine {
    pub(crate) device: Device,
    pub(crate) stream: Arc<CudaStream>,
}

impl Engine {
    pub(crate) fn new() -> Self {
        Device::open().expect("these tests need a driver");
        let context = CudaContext::new(0).unwrap();
        // SAFETY: the engine uses one stream.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream().unwrap();
        // SAFETY: each test makes its engine first, and so drops it last.
        let device = unsafe { Device::on_stream(0, stream.cu_stream().cast()) }.unwrap();
        Self { device, stream }
    }

    pub(crate) fn capture(&self, work: impl FnOnce()) -> CudaGraph {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        self.stream.begin_capture(mode).unwrap();
        work();
        self.stream.end_capture(sys::CUgraphInstantiate_flags_enum(0)).unwrap().unwrap()
    }

    pub(crate) fn read<T: Clone + Default>(&self, address: u64, len: usize) -> Vec<T> {
        let mut host = vec![T::default(); len];
        // SAFETY: the callers pass the allocation's size, and the copy ends before `host` is read.
        unsafe { result::memcpy_dtoh_async(&mut host, address, self.stream.cu_stream()) }.unwrap();
        self.stream.synchronize().unwrap();
        host
    }
}
