//! Zeroed bytes whose allocation can fail.

use std::{
    fmt,
    ops::{Deref, DerefMut},
};

use memmap2::MmapMut;

/// From here up, page faults cost more than the copy that causes them, unless pages are huge.
const MAP_FROM_BYTES: usize = 8 << 20;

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
