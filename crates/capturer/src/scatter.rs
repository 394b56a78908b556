//! Narrowing, scattering and load counting: the CPU path, and the twin of a device kernel.

use crate::{
    Kind, Layout, StepError,
    narrow::{self, Bounds, TILE_TOKENS},
};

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
    load: Option<&mut [u64]>,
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
    if narrow::is_tiled(layout) {
        let tile = &mut [0; narrow::MAX_TILE_BYTES][..TILE_TOKENS * row_bytes];
        for (at, slots) in slots.chunks(TILE_TOKENS).enumerate() {
            for (column, ids) in layers.clone().into_iter().enumerate() {
                let ids = &ids.as_ref()[at * TILE_TOKENS * width..][..slots.len() * width];
                narrow::into_tiles(layout, column, ids, width, tile);
            }
            narrow::scatter_tiles(layout, tile, slots, padding_slots, store);
        }
    } else {
        for (column, ids) in layers.clone().into_iter().enumerate() {
            narrow::into_rows(layout, column, ids.as_ref(), width, slots, padding_slots, store);
        }
    }
    if let Some(load) = load {
        for (ids, counts) in layers.into_iter().zip(load.chunks_mut(layout.limit() as usize)) {
            count_layer(layout, ids.as_ref(), width, slots, padding_slots, counts);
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

/// Finds the first invalid choice of a token that is `real`.
pub(crate) fn check_layer(
    layout: &Layout,
    column: usize,
    ids: &[i32],
    width: usize,
    real: impl Fn(usize) -> bool,
) -> Result<(), StepError> {
    let bounds = Bounds::of(layout);
    if ids.iter().fold(0, |margin, &id| margin | bounds.margin(id)) >= 0 {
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
    let (bounds, dtype) = (Bounds::of(layout), layout.dtype());
    let values = row.chunks_exact(dtype.bytes());
    let values = values.map(|value| dtype.widen(value, layout.has_sentinel()));
    values.enumerate().find(|&(_, value)| bounds.rejects(value)).map_or(Ok(()), |(at, value)| {
        let (layer, limit) = (layout.stored_layers()[at / layout.k()], layout.limit());
        Err(StepError::BadValue { token, layer, value, limit })
    })
}
