//! Loads kernels from the checked-in PTX, and launches them.

use std::{marker::PhantomData, ptr};

use bytemuck::Pod;
use cudarc::{
    driver::{CudaFunction, result},
    nvrtc::Ptx,
};

use super::{Device, Result};

/// `BLOCK_THREADS` in `common.cuh`.
pub(super) const BLOCK_THREADS: u32 = 256;

/// A kernel whose one parameter is the `#[repr(C)]` struct `Args`.
#[derive(Debug)]
pub(super) struct Kernel<Args> {
    device: Device,
    function: CudaFunction,
    args: PhantomData<Args>,
}

impl<Args: Pod> Kernel<Args> {
    pub(super) fn load<const N: usize>(
        device: &Device,
        ptx: &str,
        names: [&str; N],
    ) -> Result<[Self; N]> {
        let module = device.stream.context().load_module(Ptx::from_src(ptx))?;
        let load = |name: &str| {
            // The driver copies as many bytes as the PTX declares, whatever it is given.
            let parameter = format!("{name}_param_0[{}]", size_of::<Args>());
            assert!(ptx.contains(&parameter), "the PTX does not declare {parameter}");
            let function = module.load_function(name)?;
            Ok(Self { device: device.clone(), function, args: PhantomData })
        };
        let kernels = names.into_iter().map(load).collect::<Result<Vec<_>>>()?;
        Ok(kernels.try_into().unwrap_or_else(|_| unreachable!("one kernel for each name")))
    }

    /// Queues the kernel on a grid for up to `threads` threads, and no larger than fills the GPU.
    /// Unlike cudarc's builder, this allocates nothing.
    ///
    /// # Safety
    /// The addresses in `args` must be valid, for what the kernel does with them, until it has run.
    pub(super) unsafe fn launch(&self, args: &Args, threads: u32) -> Result<()> {
        let Device { stream, blocks, .. } = &self.device;
        let grid = (threads.div_ceil(BLOCK_THREADS).clamp(1, *blocks), 1, 1);
        let (function, block) = (self.function.cu_function(), (BLOCK_THREADS, 1, 1));
        let parameters = &mut [ptr::from_ref(args).cast_mut().cast()];
        stream.context().bind_to_thread()?;
        // SAFETY: `load` compared the size of `Args`, and the caller vouches for its addresses.
        Ok(unsafe {
            result::launch_kernel(function, grid, block, 0, stream.cu_stream(), parameters)
        }?)
    }
}
