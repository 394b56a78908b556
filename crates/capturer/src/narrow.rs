//! The loops that turn layer-major `i32` choices into narrowed rows.
//!
//! A layer adds only a few bytes to a short row, and visiting every token's row once per layer
//! would miss the cache and the TLB each time. So short rows pass through *tiles*, shaped
//! `[stored layers, TILE_TOKENS, k]`, and each is then written whole. Long rows are written in place.
//!
//! Narrowing returns whether it met an invalid value, which saves reading the input twice. That may
//! be padding's, so callers look again before they blame a token.

use crate::{
    Dtype, Layout,
    stream::{Streamer, prefetch},
};

pub(crate) const TILE_TOKENS: usize = 32;
pub(crate) const MAX_TILE_BYTES: usize = 64 << 10;
const MAX_TILED_K: usize = 32;

/// Values of a long row that are narrowed at once: a whole number of cache lines in every type.
const BLOCK_VALUES: usize = 64;

const READ_AHEAD_BYTES: usize = 2048;
const ROWS_AHEAD: usize = 8;

/// The valid values.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    min: i32,
    max: i32,
}

impl Bounds {
    pub(crate) fn of(layout: &Layout) -> Self {
        Self { min: -i32::from(layout.has_sentinel()), max: (layout.limit() - 1) as i32 }
    }

    /// Negative exactly if `value` is invalid, so that OR combines many without a branch.
    #[inline(always)]
    pub(crate) fn margin(self, value: i32) -> i32 {
        value.wrapping_sub(self.min) | self.max.wrapping_sub(value)
    }

    #[inline(always)]
    pub(crate) fn rejects(self, value: i32) -> bool {
        self.margin(value) < 0
    }

    /// Tests narrowed values at their own width, so that a vector holds as many as it can.
    #[inline(always)]
    fn rejects_any(self, dtype: Dtype, bytes: &[u8]) -> bool {
        let span = self.max - self.min;
        match dtype {
            Dtype::U8 => {
                let excess = |id: u8| id.wrapping_sub(self.min as u8).saturating_sub(span as u8);
                bytes.iter().fold(0, |any, &id| any | excess(id)) != 0
            }
            Dtype::U16 => {
                let excess = |id: u16| id.wrapping_sub(self.min as u16).saturating_sub(span as u16);
                let ids = bytes.as_chunks().0.iter().map(|&id| u16::from_le_bytes(id));
                ids.fold(0, |any, id| any | excess(id)) != 0
            }
            Dtype::I32 => {
                let ids = bytes.as_chunks().0.iter().map(|&id| i32::from_le_bytes(id));
                ids.fold(0, |margin, id| margin | self.margin(id)) < 0
            }
        }
    }
}

pub(crate) fn is_tiled(layout: &Layout) -> bool {
    layout.k() <= MAX_TILED_K && layout.row_bytes() * TILE_TOKENS <= MAX_TILE_BYTES
}

/// The room that [`into_tiles`] needs for a step.
pub(crate) fn tiles_bytes(layout: &Layout, tokens: usize) -> usize {
    if is_tiled(layout) { tokens.next_multiple_of(TILE_TOKENS) * layout.row_bytes() } else { 0 }
}

/// Narrows one layer's `[tokens, width]` matrix into its column of `tiles`.
pub(crate) fn into_tiles(
    layout: &Layout,
    column: usize,
    ids: &[i32],
    width: usize,
    tiles: &mut [u8],
) -> bool {
    let (bounds, dtype, k) = (Bounds::of(layout), layout.dtype(), layout.k());
    let start = column * TILE_TOKENS * layout.cell_bytes();
    let tiles = tiles.chunks_exact_mut(TILE_TOKENS * layout.row_bytes());
    let parts = ids.chunks(TILE_TOKENS * width).zip(tiles.map(|tile| &mut tile[start..]));
    let parts = parts.inspect(|(ids, out)| {
        prefetch(ids, READ_AHEAD_BYTES);
        prefetch(&out[..TILE_TOKENS * layout.cell_bytes()], 4 * TILE_TOKENS * layout.row_bytes());
    });
    if width == k {
        return parts.fold(0, |margin, (ids, out)| margin | cast(bounds, dtype, ids, out)) < 0;
    }
    let mut routed = [0; TILE_TOKENS * MAX_TILED_K];
    let margin = parts.fold(0, |margin, (ids, out)| {
        copy_cells(k, ids.len() / width, ids, width, &mut routed);
        margin | cast(bounds, dtype, &routed[..ids.len() / width * k], out)
    });
    margin < 0
}

/// Writes token `i` of `tiles` to row `rows[i]` of `store`, unless that is below `first_row`.
pub(crate) fn scatter_tiles(
    layout: &Layout,
    tiles: &[u8],
    rows: &[u32],
    first_row: u32,
    store: &mut [u8],
) {
    let (cell_bytes, row_bytes) = (layout.cell_bytes(), layout.row_bytes());
    let layers = layout.stored_layers().len();
    let span = |row: u32| row as usize * row_bytes..(row as usize + 1) * row_bytes;
    for (token, &row) in rows.iter().enumerate() {
        if let Some(&later) = rows.get(token + ROWS_AHEAD) {
            prefetch(&store[span(later)], 0);
        }
        let (tile, at) =
            (&tiles[token / TILE_TOKENS * TILE_TOKENS * row_bytes..], token % TILE_TOKENS);
        prefetch(&tile[at * row_bytes..][..row_bytes], TILE_TOKENS * row_bytes);
        if row >= first_row {
            let cells = &tile[at * cell_bytes..];
            copy_cells(cell_bytes, layers, cells, TILE_TOKENS * cell_bytes, &mut store[span(row)]);
        }
    }
}

/// Narrows one layer's matrix into its column of each token's row, as [`scatter_tiles`] finds them.
pub(crate) fn into_rows(
    layout: &Layout,
    column: usize,
    ids: &[i32],
    width: usize,
    rows: &[u32],
    first_row: u32,
    store: &mut [u8],
) -> bool {
    #[inline(always)]
    fn cell(bounds: Bounds, dtype: Dtype, ids: &[i32], out: &mut [u8], to: &Streamer) -> i32 {
        let block_bytes = BLOCK_VALUES * dtype.bytes();
        let (blocks, tail) = ids.as_chunks::<BLOCK_VALUES>();
        let (out, tail_out) = out.split_at_mut(blocks.len() * block_bytes);
        let mut margin = cast(bounds, dtype, tail, tail_out);
        let block = &mut [0; BLOCK_VALUES * 4][..block_bytes];
        for (ids, out) in blocks.iter().zip(out.chunks_exact_mut(block_bytes)) {
            prefetch(ids, READ_AHEAD_BYTES);
            margin |= cast(bounds, dtype, ids, block);
            to.copy(block, out);
        }
        margin
    }
    let (bounds, cell_bytes, row_bytes) =
        (Bounds::of(layout), layout.cell_bytes(), layout.row_bytes());
    let streamer = Streamer::new();
    let mut margin = 0;
    for (ids, &row) in ids.chunks_exact(width).zip(rows).filter(|(_, row)| **row >= first_row) {
        let ids = &ids[..layout.k()];
        let out = &mut store[row as usize * row_bytes + column * cell_bytes..][..cell_bytes];
        margin |= match layout.dtype() {
            Dtype::U8 => cell(bounds, Dtype::U8, ids, out, &streamer),
            Dtype::U16 => cell(bounds, Dtype::U16, ids, out, &streamer),
            Dtype::I32 => cell(bounds, Dtype::I32, ids, out, &streamer),
        };
    }
    margin < 0
}

/// Copies rows that were narrowed elsewhere to those of `rows` that are not below `first_row`.
pub(crate) fn copy_rows(
    layout: &Layout,
    narrowed: &[u8],
    rows: &[u32],
    first_row: u32,
    store: &mut [u8],
) -> bool {
    let (bounds, dtype, row_bytes) = (Bounds::of(layout), layout.dtype(), layout.row_bytes());
    let span = |row: u32| row as usize * row_bytes..(row as usize + 1) * row_bytes;
    let rows = rows.iter().copied().filter(|&row| row >= first_row);
    let mut later_rows = rows.clone().skip(ROWS_AHEAD);
    let (streamer, is_short, mut suspect) = (Streamer::new(), is_tiled(layout), false);
    for (from, row) in narrowed.chunks_exact(row_bytes).zip(rows) {
        if is_short {
            later_rows.next().inspect(|&later| prefetch(&store[span(later)], 0));
            suspect |= bounds.rejects_any(dtype, from);
            store[span(row)].copy_from_slice(from);
            continue;
        }
        let block_bytes = BLOCK_VALUES * size_of::<i32>();
        for (from, to) in from.chunks(block_bytes).zip(store[span(row)].chunks_mut(block_bytes)) {
            prefetch(from, READ_AHEAD_BYTES);
            suspect |= bounds.rejects_any(dtype, from);
            streamer.copy(from, to);
        }
    }
    suspect
}

/// Packs `count` cells of `len` elements, which lie `stride` apart in `from`.
#[inline(always)]
fn copy_cells<T: Copy>(len: usize, count: usize, from: &[T], stride: usize, to: &mut [T]) {
    #[inline(always)]
    fn copy<T: Copy>(len: usize, count: usize, from: &[T], stride: usize, to: &mut [T]) {
        for (at, cell) in to[..count * len].chunks_exact_mut(len).enumerate() {
            cell.copy_from_slice(&from[at * stride..][..len]);
        }
    }
    // A constant length turns each copy into a move or two instead of a call.
    match len {
        2 => copy(2, count, from, stride, to),
        4 => copy(4, count, from, stride, to),
        6 => copy(6, count, from, stride, to),
        8 => copy(8, count, from, stride, to),
        10 => copy(10, count, from, stride, to),
        12 => copy(12, count, from, stride, to),
        16 => copy(16, count, from, stride, to),
        20 => copy(20, count, from, stride, to),
        _ => copy(len, count, from, stride, to),
    }
}

/// Narrows `ids` into the start of `out`, and returns their combined [`Bounds::margin`].
#[inline(always)]
fn cast(bounds: Bounds, dtype: Dtype, ids: &[i32], out: &mut [u8]) -> i32 {
    // Separate loops, because each vectorises best at its own width.
    let margin = ids.iter().fold(0, |margin, &id| margin | bounds.margin(id));
    match dtype {
        Dtype::U8 => out.iter_mut().zip(ids).for_each(|(out, &id)| *out = id as u8),
        Dtype::U16 => {
            let pairs = out.as_chunks_mut().0.iter_mut().zip(ids);
            pairs.for_each(|(out, &id)| *out = (id as u16).to_le_bytes());
        }
        Dtype::I32 => {
            let pairs = out.as_chunks_mut().0.iter_mut().zip(ids);
            pairs.for_each(|(out, &id)| *out = id.to_le_bytes());
        }
    }
    margin
}
