//! Large allocations, on huge pages where the system has them.

use std::{
    fmt,
    ops::{Deref, DerefMut},
};

use memmap2::MmapMut;

/// From here up, page faults cost more than the copy that causes them, unless pages are huge.
const MAP_FROM_BYTES: usize = 8 << 20;

/// Zeroed bytes whose allocation can fail.
pub(crate) enum Buffer {
    Heap(Vec<u8>),
    /// Takes memory only as it is written.
    Mapped(MmapMut),
}

impl Buffer {
    pub(crate) fn zeroed(bytes: usize) -> Option<Self> {
        if bytes < MAP_FROM_BYTES {
            return Some(Self::Heap(vec![0; bytes]));
        }
        let map = MmapMut::map_anon(bytes).ok()?;
        // Only a hint: the map works without huge pages.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Some(Self::Mapped(map))
    }
}

/// An empty vector with room for `bytes`, for output that must be an ordinary `Vec` or `String`.
pub(crate) fn with_capacity(bytes: usize) -> Vec<u8> {
    let vec = Vec::<u8>::with_capacity(bytes);
    #[cfg(target_os = "linux")]
    if bytes >= MAP_FROM_BYTES {
        const HUGE_PAGE_BYTES: usize = 2 << 20;
        let skipped = vec.as_ptr().addr().wrapping_neg() % HUGE_PAGE_BYTES;
        let start = vec.as_ptr().wrapping_add(skipped).cast_mut().cast();
        let whole_pages_bytes = (bytes - skipped) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
        #[expect(unsafe_code, reason = "the standard library has no such hint")]
        // SAFETY: the range lies inside the allocation, and this advice changes no contents.
        unsafe {
            libc::madvise(start, whole_pages_bytes, libc::MADV_HUGEPAGE)
        };
    }
    vec
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Mapped(bytes) => bytes,
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Mapped(bytes) => bytes,
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.len())
    }
}
