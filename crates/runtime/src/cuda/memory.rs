//! Device memory, and copies to and from it that do not make the host wait.

use std::{collections::VecDeque, ptr, slice};

use cudarc::driver::{CudaEvent, CudaSlice, DevicePtr, PinnedHostSlice, sys};

use super::{Device, Result};

/// Device memory. It is freed in stream order, so work that is already queued may still use it.
#[derive(Debug)]
pub(super) struct Buffer {
    memory: CudaSlice<u8>,
    pub(super) address: u64,
}

impl Buffer {
    pub(super) fn zeroed(device: &Device, bytes: usize) -> Result<Self> {
        // The driver refuses an empty allocation.
        let memory = device.stream.alloc_zeros(bytes.max(1))?;
        let address = memory.device_ptr(&device.stream).0;
        Ok(Self { memory, address })
    }

    pub(super) fn bytes(&self) -> usize {
        self.memory.len()
    }

    /// Becomes a new zeroed buffer if it has fewer than `bytes`.
    pub(super) fn grow(&mut self, device: &Device, bytes: usize) -> Result<()> {
        if self.bytes() < bytes {
            *self = Self::zeroed(device, bytes.next_power_of_two())?;
        }
        Ok(())
    }

    /// Queues the zeroing of the first `bytes` on `device`'s stream.
    pub(super) fn clear_start(&mut self, device: &Device, bytes: usize) -> Result<()> {
        Ok(device.stream.memset_zeros(&mut self.memory.slice_mut(..bytes))?)
    }
}

/// Pinned host memory, with an event that tells when the device has finished with it.
///
/// cudarc's own accessors do not wait once its event tracking is off.
#[derive(Debug)]
pub(super) struct Pinned {
    device: Device,
    memory: PinnedHostSlice<u8>,
    /// Asking cudarc for this touches an event, which graph capture forbids.
    address: usize,
    released: CudaEvent,
}

impl Pinned {
    pub(super) fn new(device: &Device, bytes: usize, fill: u8) -> Result<Self> {
        let context = device.stream.context();
        // Without flags, as cudarc's default is write-combined memory, which is slow to read.
        // SAFETY: the memory is initialised below.
        let mut memory = unsafe { context.alloc_pinned_with_flags::<u8>(bytes, 0) }?;
        let start = memory.as_mut_ptr()?;
        // SAFETY: `start` points at `bytes` new bytes.
        unsafe { start.write_bytes(fill, bytes) };
        let (address, released) = (start.expose_provenance(), context.new_event(None)?);
        Ok(Self { device: device.clone(), memory, address, released })
    }

    fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }

    /// Queues a copy of the first `bytes` of `source`. A graph may capture this.
    ///
    /// # Safety
    /// [`release`](Self::release) must come between each such copy and the next `wait`.
    pub(super) unsafe fn download(&mut self, source: &Buffer, bytes: usize) -> Result<()> {
        assert!(bytes <= source.bytes() && bytes <= self.memory.len());
        let (host, stream) = (self.start().cast(), self.device.stream.cu_stream());
        self.device.stream.context().bind_to_thread()?;
        // SAFETY: both sides hold `bytes`, and `drop` waits for the stream.
        Ok(unsafe { sys::cuMemcpyDtoHAsync_v2(host, source.address, bytes, stream) }.result()?)
    }

    /// Marks the point in the stream after which the host may use the memory again.
    pub(super) fn release(&mut self) -> Result<()> {
        Ok(self.released.record(&self.device.stream)?)
    }

    /// Makes later work on `other`'s stream wait for the last release. The host does not wait.
    pub(super) fn order_before(&self, other: &Device) -> Result<()> {
        Ok(other.stream.wait(&self.released)?)
    }

    pub(super) fn is_ready(&self) -> Result<bool> {
        self.device.stream.context().bind_to_thread()?;
        Ok(self.released.try_is_complete()?)
    }

    /// The memory, once the stream has passed the last release.
    pub(super) fn wait(&mut self) -> Result<&mut [u8]> {
        self.released.synchronize()?;
        // SAFETY: the bytes are initialised, every copy has ended, and the borrow of `self`
        // stops another from starting.
        Ok(unsafe { slice::from_raw_parts_mut(self.start(), self.memory.len()) })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // A copy may still be queued. If the stream has failed, none will run.
        let _ = self.device.stream.synchronize();
    }
}

/// Copies to the device through a ring of pinned buffers.
#[derive(Debug, Default)]
pub(super) struct Uploader {
    /// Oldest copy first.
    ring: VecDeque<Pinned>,
    /// Freeing pinned memory can wait for the device, so buffers that became too small stay.
    outgrown: Vec<Pinned>,
}

impl Uploader {
    /// The host waits only when the device is this many copies behind, which bounds the memory.
    const MAX_IN_FLIGHT: usize = 16;
    const MIN_BYTES: usize = 4096;

    /// Queues one copy of `parts`, end to end, to the start of `target`.
    pub(super) fn copy(&mut self, device: &Device, parts: &[&[u8]], target: &Buffer) -> Result<()> {
        let bytes = parts.iter().map(|part| part.len()).sum();
        assert!(bytes <= target.bytes());
        if bytes == 0 {
            return Ok(());
        }
        let mut staging = self.take(device, bytes)?;
        let (mut at, memory) = (0, staging.wait()?);
        for part in parts {
            memory[at..at + part.len()].copy_from_slice(part);
            at += part.len();
        }
        let (host, stream) = (memory.as_ptr().cast(), device.stream.cu_stream());
        // SAFETY: both sides hold `bytes`, and the staging is not touched until its release.
        unsafe { sys::cuMemcpyHtoDAsync_v2(target.address, host, bytes, stream) }.result()?;
        staging.release()?;
        self.ring.push_back(staging);
        Ok(())
    }

    fn take(&mut self, device: &Device, bytes: usize) -> Result<Pinned> {
        let oldest_is_ready = self.ring.front().map_or(Ok(false), Pinned::is_ready)?;
        let reuse = oldest_is_ready || self.ring.len() == Self::MAX_IN_FLIGHT;
        match self.ring.pop_front_if(|_| reuse) {
            Some(staging) if staging.memory.len() >= bytes => return Ok(staging),
            too_small => self.outgrown.extend(too_small),
        }
        Pinned::new(device, bytes.next_power_of_two().max(Self::MIN_BYTES), 0)
    }
}
