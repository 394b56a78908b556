//! Narrowing, scattering and load counting: the CPU path, and the twin of a device kernel.

use crate::{Dtype, Kind, Layout, StepError};

/// Narrow cells are converted this many bytes at a time, so that the loop vectorises across tokens.
const TILE_BYTES: usize = 2048;

/// Tokens whose rows stay in the nearest cache while every layer is written to them.
const TILE_TOKENS: usize = 64;

/// Narrows a step's choices, writes each token's row at its slot and counts expert load.
///
/// `layers[i]` is the `[tokens, width]` matrix of the `i`-th stored layer, and may go on past
/// `slots.len()` tokens. `store` is an array of narrowed rows, indexed by slot; a token whose slot
/// is below `padding_slots` is neither checked, written nor counted. For the compact rows that
/// [`Capturer::commit_narrowed`](crate::Capturer::commit_narrowed) takes, number the real tokens
/// from 1, give padding 0, and pass `store` on without its first row.
///
/// On an error nothing is written or counted. A bad value is reported for the lowest layer, then
/// the lowest token.
pub fn narrow_and_scatter<L: AsRef<[i32]>>(
    layout: &Layout,
    layers: impl IntoIterator<Item = L> + Clone,
    width: usize,
    slots: &[u32],
    padding_slots: u32,
    store: &mut [u8],
    mut load: Option<&mut [u64]>,
) -> Result<(), StepError> {
    let row_bytes = layout.row_bytes();
    if row_bytes == 0 {
        return Ok(());
    }
    check_width(layout, width)?;
    check_slots(slots, store.len() / row_bytes)?;
    exact_len(
        "the list of layers",
        layers.clone().into_iter().count(),
        layout.stored_layers().len(),
    )?;
    if let Some(load) = &load {
        exact_len("the load table", load.len(), layout.load_len())?;
    }
    let real = |token: usize| slots[token] >= padding_slots;
    for (column, ids) in layers.clone().into_iter().enumerate() {
        let (len, needed) = (ids.as_ref().len(), slots.len() * width);
        let ids = ids.as_ref().get(..needed);
        let ids = ids.ok_or(StepError::BadLength { what: "a layer's matrix", len, needed })?;
        check_layer(layout, column, ids, width, real)?;
    }
    for (tile, slots) in slots.chunks(TILE_TOKENS).enumerate() {
        for (column, ids) in layers.clone().into_iter().enumerate() {
            let ids = &ids.as_ref()[tile * TILE_TOKENS * width..][..slots.len() * width];
            scatter_layer(layout, column, ids, width, slots, padding_slots, store);
            if let Some(load) = &mut load {
                let counts = &mut load[column * layout.limit() as usize..];
                count_layer(layout, ids, width, slots, padding_slots, counts);
            }
        }
    }
    Ok(())
}

/// Adds one layer's `[tokens, width]` choices to `load`, which is `[stored layers, experts]`, for
/// an engine that balances experts without keeping rows. Tokens whose slot is below
/// `padding_slots` are skipped. On an error nothing is counted.
pub fn count_load(
    layout: &Layout,
    layer: usize,
    ids: &[i32],
    width: usize,
    slots: &[u32],
    padding_slots: u32,
    load: &mut [u64],
) -> Result<(), StepError> {
    let column = column_of(layout, layer)?;
    check_width(layout, width)?;
    exact_len("a layer's matrix", ids.len(), slots.len() * width)?;
    exact_len("the load table", load.len(), layout.load_len())?;
    check_layer(layout, column, ids, width, |token| slots[token] >= padding_slots)?;
    let counts = &mut load[column * layout.limit() as usize..];
    count_layer(layout, ids, width, slots, padding_slots, counts);
    Ok(())
}

fn count_layer(
    layout: &Layout,
    ids: &[i32],
    width: usize,
    slots: &[u32],
    padding_slots: u32,
    counts: &mut [u64],
) {
    for (ids, _) in ids.chunks_exact(width).zip(slots).filter(|(_, slot)| **slot >= padding_slots) {
        for &id in ids[..layout.k()].iter().filter(|&&id| id >= 0) {
            counts[id as usize] += 1;
        }
    }
}

/// Adds a valid narrowed row of experts to `load`.
pub(crate) fn count_row(layout: &Layout, row: &[u8], load: &mut [u64]) {
    debug_assert_eq!(layout.kind(), Kind::RoutedExperts);
    let dtype = layout.dtype();
    let layers = load.chunks_exact_mut(layout.limit() as usize);
    for (cell, counts) in row.chunks_exact(layout.cell_bytes()).zip(layers) {
        for value in cell.chunks_exact(dtype.bytes()) {
            counts[dtype.widen(value, false) as usize] += 1;
        }
    }
}

pub(crate) fn column_of(layout: &Layout, layer: usize) -> Result<usize, StepError> {
    layout.stored_layers().binary_search(&layer).map_err(|_| StepError::UnknownLayer(layer))
}

pub(crate) fn exact_len(what: &'static str, len: usize, needed: usize) -> Result<(), StepError> {
    if len == needed { Ok(()) } else { Err(StepError::BadLength { what, len, needed }) }
}

pub(crate) fn check_slots(slots: &[u32], count: usize) -> Result<(), StepError> {
    match slots.iter().copied().max() {
        Some(slot) if slot as usize >= count => Err(StepError::BadSlot { slot, slots: count }),
        _ => Ok(()),
    }
}

pub(crate) fn check_width(layout: &Layout, width: usize) -> Result<(), StepError> {
    let (k, shared) = (layout.k(), layout.shared_experts());
    let fits = width > 0 && (width == k || width == k + shared);
    if fits { Ok(()) } else { Err(StepError::BadWidth { width, k, shared }) }
}

/// The valid values.
#[derive(Clone, Copy)]
struct Bounds {
    min: i32,
    max: i32,
}

impl Bounds {
    fn of(layout: &Layout) -> Self {
        Self { min: -i32::from(layout.has_sentinel()), max: (layout.limit() - 1) as i32 }
    }

    /// Without a branch, so that callers vectorise.
    #[inline(always)]
    fn rejects(self, value: i32) -> bool {
        (value < self.min) | (value > self.max)
    }
}

/// Finds the first invalid choice of a token that is `real`.
pub(crate) fn check_layer(
    layout: &Layout,
    column: usize,
    ids: &[i32],
    width: usize,
    real: impl Fn(usize) -> bool,
) -> Result<(), StepError> {
    let bounds = Bounds::of(layout);
    if !ids.iter().fold(false, |bad, &id| bad | bounds.rejects(id)) {
        return Ok(());
    }
    for (token, ids) in ids.chunks_exact(width).enumerate().filter(|(token, _)| real(*token)) {
        if let Some(&value) = ids[..layout.k()].iter().find(|&&id| bounds.rejects(id)) {
            let (layer, limit) = (layout.stored_layers()[column], layout.limit());
            return Err(StepError::BadValue { token, layer, value, limit });
        }
    }
    Ok(())
}

/// Finds the first invalid value in a row that was narrowed elsewhere.
pub(crate) fn check_row(layout: &Layout, token: usize, row: &[u8]) -> Result<(), StepError> {
    #[inline(always)]
    fn first_bad(layout: &Layout, dtype: Dtype, row: &[u8]) -> Option<(usize, i32)> {
        let (bounds, sentinel) = (Bounds::of(layout), layout.has_sentinel());
        let values = row.chunks_exact(dtype.bytes()).map(|value| dtype.widen(value, sentinel));
        let bad = values.clone().fold(false, |bad, value| bad | bounds.rejects(value));
        if bad { values.enumerate().find(|&(_, value)| bounds.rejects(value)) } else { None }
    }
    let bad = match layout.dtype() {
        Dtype::U8 => first_bad(layout, Dtype::U8, row),
        Dtype::U16 => first_bad(layout, Dtype::U16, row),
        Dtype::I32 => first_bad(layout, Dtype::I32, row),
    };
    bad.map_or(Ok(()), |(at, value)| {
        let (layer, limit) = (layout.stored_layers()[at / layout.k()], layout.limit());
        Err(StepError::BadValue { token, layer, value, limit })
    })
}

/// Writes one layer's cell into each token's row, skipping rows below `first_row`.
///
/// Returns whether it met an invalid value. That may be padding's or a shared expert's, which
/// [`check_layer`] settles; checking on the way saves reading the matrix twice.
pub(crate) fn scatter_layer(
    layout: &Layout,
    column: usize,
    ids: &[i32],
    width: usize,
    rows: &[u32],
    first_row: u32,
    store: &mut [u8],
) -> bool {
    let (bounds, dtype) = (Bounds::of(layout), layout.dtype());
    let (cell_bytes, stride) = (layout.cell_bytes(), width * dtype.bytes());
    let cells = &mut store[column * cell_bytes..];
    let mut target = Target { cells, row_bytes: layout.row_bytes(), first_row };
    let mut suspect = false;
    if stride > TILE_BYTES / 8 {
        for (ids, &row) in ids.chunks_exact(width).zip(rows) {
            if let Some(cell) = target.cell(row, cell_bytes) {
                suspect |= narrow(bounds, dtype, &ids[..layout.k()], cell);
            }
        }
        return suspect;
    }
    let mut tile = [0; TILE_BYTES];
    let tokens = TILE_BYTES / stride;
    for (ids, rows) in ids.chunks(tokens * width).zip(rows.chunks(tokens)) {
        suspect |= narrow(bounds, dtype, ids, &mut tile);
        // A constant size turns each copy into one move instead of a call.
        match cell_bytes {
            2 => target.copy(&tile, stride, rows, 2),
            4 => target.copy(&tile, stride, rows, 4),
            6 => target.copy(&tile, stride, rows, 6),
            8 => target.copy(&tile, stride, rows, 8),
            12 => target.copy(&tile, stride, rows, 12),
            16 => target.copy(&tile, stride, rows, 16),
            20 => target.copy(&tile, stride, rows, 20),
            _ => target.copy(&tile, stride, rows, cell_bytes),
        }
    }
    suspect
}

/// One layer's cells within an array of rows.
struct Target<'a> {
    cells: &'a mut [u8],
    row_bytes: usize,
    first_row: u32,
}

impl Target<'_> {
    #[inline(always)]
    fn cell(&mut self, row: u32, cell_bytes: usize) -> Option<&mut [u8]> {
        (row >= self.first_row)
            .then(|| &mut self.cells[row as usize * self.row_bytes..][..cell_bytes])
    }

    #[inline(always)]
    fn copy(&mut self, tile: &[u8], stride: usize, rows: &[u32], cell_bytes: usize) {
        for (source, &row) in tile.chunks_exact(stride).zip(rows) {
            if let Some(cell) = self.cell(row, cell_bytes) {
                cell.copy_from_slice(&source[..cell_bytes]);
            }
        }
    }
}

fn narrow(bounds: Bounds, dtype: Dtype, ids: &[i32], out: &mut [u8]) -> bool {
    #[inline(always)]
    fn cast<const N: usize>(
        bounds: Bounds,
        ids: &[i32],
        out: &mut [u8],
        to_bytes: impl Fn(i32) -> [u8; N],
    ) -> bool {
        let mut bad = 0;
        for (out, &id) in out.as_chunks_mut().0.iter_mut().zip(ids) {
            *out = to_bytes(id);
            bad |= -i32::from(bounds.rejects(id));
        }
        bad != 0
    }
    match dtype {
        Dtype::U8 => cast(bounds, ids, out, |id| [id as u8]),
        Dtype::U16 => cast(bounds, ids, out, |id| (id as u16).to_le_bytes()),
        Dtype::I32 => cast(bounds, ids, out, i32::to_le_bytes),
    }
}
