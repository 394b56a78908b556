//! What the kernels' benchmarks share: flags, timers, and the lines that they print.
#![expect(unsafe_code, reason = "graphs are captured as an engine would capture them")]

use std::{env, error::Error, sync::Arc, time::Instant};

use batchloom_runtime::cuda::Device;
use cudarc::driver::{CudaContext, CudaStream, sys};

pub(crate) type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

pub(crate) fn has_flag(flag: &str) -> bool {
    env::args().any(|arg| arg == flag)
}

pub(crate) fn print(state: &str, device: &str, path: &str, us: f64) {
    println!(r#"{{"state":"{state}","device":"{device}","path":"{path}","us":{us:.1}}}"#);
}

/// The median is of many short samples, so the ones that other programs interrupt do not count.
pub(crate) fn median_us(samples: usize, mut job: impl FnMut() -> Result) -> Result<f64> {
    job()?;
    let mut times = Vec::new();
    for _ in 0..samples {
        let start = Instant::now();
        job()?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[samples / 2])
}

/// `device`'s stream as an engine holds it. `device` must outlive it.
pub(crate) fn stream_of(device: &Device) -> Result<Arc<CudaStream>> {
    let context = CudaContext::new(0)?;
    // SAFETY: this handle uses one stream, which `device` keeps alive.
    Ok(unsafe {
        context.disable_event_tracking();
        context.wrap_borrowed_stream(device.raw_stream().cast())
    })
}

/// Prints the time of one launch of a graph of `work`, with its data in L2 and without.
pub(crate) fn time_graph(
    state: &str,
    device: &Device,
    samples: usize,
    work: impl FnOnce() -> Result,
) -> Result {
    let stream = stream_of(device)?;
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    work()?;
    let graph = stream.end_capture(sys::CUgraphInstantiate_flags_enum(0))?.ok_or("no graph")?;

    // Writing several times the size of L2 leaves nothing of the kernel's data in it.
    let mut ballast = stream.alloc_zeros::<u8>(256 << 20)?;
    let burst = samples.min(20);
    let mut per_launch = |flush: bool, launch: bool| {
        let us = median_us(samples.div_ceil(burst), || {
            for _ in 0..burst {
                flush.then(|| stream.memset_zeros(&mut ballast)).transpose()?;
                launch.then(|| graph.launch()).transpose()?;
            }
            Ok(stream.synchronize()?)
        });
        us.map(|us| us / burst as f64)
    };
    print(state, device.name(), "graph, warm", per_launch(false, true)?);
    print(state, device.name(), "graph, cold", per_launch(true, true)? - per_launch(true, false)?);
    Ok(())
}
