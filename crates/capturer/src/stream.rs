//! Prefetching, and stores that go around the cache. Other processors than x86-64 do without.
//!
//! An ordinary store first reads the line that it overwrites. A step of indexer rows is larger than
//! any cache, so that read is a third of its memory traffic.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{
    __m128i, _MM_HINT_T0, _mm_loadu_si128, _mm_prefetch, _mm_sfence, _mm_stream_si128,
};

/// Starts loading the memory that lies `ahead_bytes` after `near` and is as long.
#[inline(always)]
pub(crate) fn prefetch<T>(near: &[T], ahead_bytes: usize) {
    let start = near.as_ptr().cast::<i8>().wrapping_add(ahead_bytes);
    for line in (0..size_of_val(near).div_ceil(64)).map(|line| start.wrapping_add(line * 64)) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: SSE is part of x86-64, and a prefetch may name any address.
        unsafe {
            _mm_prefetch::<_MM_HINT_T0>(line)
        };
        #[cfg(not(target_arch = "x86_64"))]
        let _ = line;
    }
}

/// What it wrote must not be read, or shown to another thread, until it is dropped.
pub(crate) struct Streamer(());

impl Streamer {
    pub(crate) fn new() -> Self {
        Self(())
    }

    /// Copies between slices of equal length.
    #[inline(always)]
    pub(crate) fn copy(&self, from: &[u8], to: &mut [u8]) {
        #[cfg(target_arch = "x86_64")]
        if to.as_ptr().cast::<__m128i>().is_aligned() && to.len().is_multiple_of(16) {
            for (from, to) in from.as_chunks::<16>().0.iter().zip(to.as_chunks_mut::<16>().0) {
                // SAFETY: both are 16 bytes long and `to` is aligned to 16. The fence in `drop`
                // comes before the memory is next read.
                unsafe {
                    _mm_stream_si128(to.as_mut_ptr().cast(), _mm_loadu_si128(from.as_ptr().cast()));
                }
            }
            return;
        }
        to.copy_from_slice(from);
    }
}

impl Drop for Streamer {
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: SSE is part of x86-64.
        unsafe {
            _mm_sfence();
        }
    }
}
