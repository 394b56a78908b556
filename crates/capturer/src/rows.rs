//! A `[rows, layers, k]` array that stays narrow until it is read.

use std::fmt;

use crate::{Dtype, Layout, buffer::Buffer, wire::WireError};

/// Values are widened this many at a time, which keeps the copy in the nearest cache.
const CHUNK_VALUES: usize = 3 << 10;

/// The choices of consecutive tokens, shaped `[rows, layers, k]`. Dense layers read as 0.
pub struct Rows {
    shape: [usize; 3],
    dtype: Dtype,
    /// All ones means -1.
    sentinel: bool,
    /// Set if `bytes` leaves out dense layers.
    sparse: Option<Layout>,
    /// May go on past the last row.
    bytes: Buffer,
}

/// A stretch of the array in row-major order.
enum Run<'a> {
    Stored(&'a [u8]),
    Zeros(usize),
}

impl Rows {
    /// An array of any `i32` values in row-major order.
    pub fn from_values(shape: [usize; 3], values: &[i32]) -> Result<Self, WireError> {
        let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Self::from_bytes(shape, Dtype::I32, bytes)
    }

    pub(crate) fn from_bytes(
        shape: [usize; 3],
        dtype: Dtype,
        bytes: Vec<u8>,
    ) -> Result<Self, WireError> {
        let [rows, layers, k] = shape;
        if layers == 0 || k == 0 {
            return Err(WireError::EmptyRow);
        }
        let expected = [layers, k, rows].into_iter().try_fold(dtype.bytes(), usize::checked_mul);
        if expected != Some(bytes.len()) {
            return Err(WireError::ShapeMismatch { shape, bytes: bytes.len() });
        }
        Ok(Self { shape, dtype, sentinel: false, sparse: None, bytes: Buffer::Heap(bytes) })
    }

    pub(crate) fn narrowed(layout: &Layout, rows: usize, bytes: Buffer) -> Self {
        Self {
            shape: [rows, layout.layers(), layout.k()],
            dtype: layout.dtype(),
            sentinel: layout.has_sentinel(),
            sparse: (layout.stored_layers().len() < layout.layers()).then(|| layout.clone()),
            bytes,
        }
    }

    /// `[rows, layers, k]`.
    pub fn shape(&self) -> [usize; 3] {
        self.shape
    }

    /// The type to export as: it holds every value that these rows could have.
    pub fn dtype(&self) -> Dtype {
        if self.sentinel { Dtype::I32 } else { self.dtype }
    }

    /// The `k` choices of one row and layer, or `None` outside the shape.
    pub fn get(&self, row: usize, layer: usize) -> Option<impl Iterator<Item = i32> + '_> {
        let [rows, layers, k] = self.shape;
        if row >= rows || layer >= layers {
            return None;
        }
        let cell = match self.sparse.as_ref().map(Layout::stored_layers) {
            Some(stored) => stored.binary_search(&layer).ok().map(|at| row * stored.len() + at),
            None => Some(row * layers + layer),
        };
        let size = self.dtype.bytes();
        let value = move |at: usize| self.dtype.widen(&self.bytes[at * size..], self.sentinel);
        Some((0..k).map(move |at| cell.map_or(0, |cell| value(cell * k + at))))
    }

    /// Every value, in row-major order.
    pub fn to_vec(&self) -> Vec<i32> {
        let mut values = Vec::with_capacity(self.len());
        self.widened(|chunk| values.extend_from_slice(chunk));
        values
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Passes every value to `sink` in order, some thousands at a time.
    pub(crate) fn widened(&self, mut sink: impl FnMut(&[i32])) {
        let mut chunk = [0; CHUNK_VALUES];
        let mut filled = 0;
        let size = self.dtype.bytes();
        self.runs(|mut run| {
            loop {
                let room = &mut chunk[filled..];
                let count = match &mut run {
                    Run::Stored(bytes) => {
                        let (now, later) = bytes.split_at(bytes.len().min(room.len() * size));
                        self.widen(now, room);
                        *bytes = later;
                        now.len() / size
                    }
                    Run::Zeros(left) => {
                        let count = room.len().min(*left);
                        room[..count].fill(0);
                        *left -= count;
                        count
                    }
                };
                filled += count;
                if filled < CHUNK_VALUES {
                    break;
                }
                sink(&chunk);
                filled = 0;
            }
        });
        sink(&chunk[..filled]);
    }

    fn widen(&self, bytes: &[u8], out: &mut [i32]) {
        #[inline(always)]
        fn each(dtype: Dtype, sentinel: bool, bytes: &[u8], out: &mut [i32]) {
            for (out, value) in out.iter_mut().zip(bytes.chunks_exact(dtype.bytes())) {
                *out = dtype.widen(value, sentinel);
            }
        }
        match self.dtype {
            Dtype::U8 => each(Dtype::U8, self.sentinel, bytes, out),
            Dtype::U16 => each(Dtype::U16, self.sentinel, bytes, out),
            Dtype::I32 => each(Dtype::I32, self.sentinel, bytes, out),
        }
    }

    fn runs<'a>(&'a self, mut visit: impl FnMut(Run<'a>)) {
        let Some(layout) = &self.sparse else {
            return visit(Run::Stored(&self.bytes[..self.len() * self.dtype.bytes()]));
        };
        let [rows, layers, k] = self.shape;
        let spans: Vec<_> = layout.stored_layers().chunk_by(|a, b| a + 1 == *b).collect();
        let mut bytes = &self.bytes[..];
        for _ in 0..rows {
            let mut next_layer = 0;
            for span in &spans {
                let (stored, rest) = bytes.split_at(span.len() * layout.cell_bytes());
                visit(Run::Zeros((span[0] - next_layer) * k));
                visit(Run::Stored(stored));
                (bytes, next_layer) = (rest, span[0] + span.len());
            }
            visit(Run::Zeros((layers - next_layer) * k));
        }
    }
}

/// Arrays are equal if their shapes and values are, however they are stored.
impl PartialEq for Rows {
    fn eq(&self, other: &Self) -> bool {
        self.shape == other.shape && self.to_vec() == other.to_vec()
    }
}

impl Eq for Rows {}

impl Clone for Rows {
    fn clone(&self) -> Self {
        let [rows, layers, k] = self.shape;
        let row_bytes =
            self.sparse.as_ref().map_or(layers * k * self.dtype.bytes(), Layout::row_bytes);
        let bytes = Buffer::Heap(self.bytes[..rows * row_bytes].to_vec());
        Self { bytes, sparse: self.sparse.clone(), ..*self }
    }
}

impl fmt::Debug for Rows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rows({:?} of {:?})", self.shape, self.dtype)
    }
}
