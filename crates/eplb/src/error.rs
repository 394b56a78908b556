//! Why a call was refused.

use crate::{MAX_LAYERS, MAX_SLOTS, MAX_SLOTS_PER_GPU};

/// A refusal. The call that returns one has changed nothing, unless its documentation says so.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant and fields")]
pub enum Error {
    #[error("the number of {0} must be at least 1")]
    Zero(&'static str),
    #[error("{0} slots a layer are over the limit of {MAX_SLOTS}")]
    TooManySlots(usize),
    #[error("{0} slots a GPU are over the limit of {MAX_SLOTS_PER_GPU}")]
    TooManySlotsPerGpu(usize),
    #[error("{0} layers are over the limit of {MAX_LAYERS}")]
    TooManyLayers(usize),
    #[error("{count} {what} cannot be shared equally among {parts} {among}")]
    Indivisible { count: usize, what: &'static str, parts: usize, among: &'static str },
    #[error("there is no {what} {index}: the {count} {what}s are numbered from 0")]
    OutOfRange { what: &'static str, index: usize, count: usize },
    #[error("{experts} experts do not fit in {slots} slots on live GPUs")]
    TooFewSlots { experts: usize, slots: usize },
    #[error("layer {layer} has {found} {what}, but {expected} were expected")]
    Ragged { layer: usize, what: &'static str, found: usize, expected: usize },
    #[error("layer {layer}, expert {expert}: the count {count} is negative or not finite")]
    BadCount { layer: usize, expert: usize, count: f64 },
    #[error("the counts of layer {0} are too large to add up")]
    Overflow(usize),
    #[error("layer {layer}, slot {slot}: there is no expert {expert} among {experts}")]
    UnknownExpert { layer: usize, slot: usize, expert: u32, experts: usize },
    #[error("layer {layer}, slot {slot} is empty, but its GPU is live")]
    EmptySlot { layer: usize, slot: usize },
    #[error("layer {layer}: expert {expert} has no slot on a live GPU")]
    Unserved { layer: usize, expert: usize },
    #[error("the placement has {placed} {what}, but {expected} were expected")]
    Mismatch { what: &'static str, placed: usize, expected: usize },
    #[error(
        "filling the live GPUs with every expert takes {needed} moves, over the {allowed} allowed"
    )]
    TooFewMoves { needed: usize, allowed: usize },
    #[error("an interval of {interval} passes is shorter than the recorder's buffer of {buffer}")]
    IntervalTooShort { interval: usize, buffer: usize },
    #[error("the utilisation threshold {0} is not between 0 and 1")]
    BadThreshold(f64),
    #[error("a recorder buffer of {0} passes would take more than 4 GiB")]
    BufferTooLarge(usize),
    #[error("the last update has been neither committed nor abandoned")]
    UpdateOutstanding,
    #[error("there is no update to commit")]
    NoUpdate,
    #[error("cannot sum the counts across ranks")]
    Collective(#[source] Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    pub(crate) fn check_index(what: &'static str, index: usize, count: usize) -> Result<(), Self> {
        if index < count { Ok(()) } else { Err(Self::OutOfRange { what, index, count }) }
    }

    pub(crate) fn check_layers(layers: usize) -> Result<(), Self> {
        match layers {
            0 => Err(Self::Zero("layers")),
            1..=MAX_LAYERS => Ok(()),
            _ => Err(Self::TooManyLayers(layers)),
        }
    }

    pub(crate) fn check_row(
        layer: usize,
        what: &'static str,
        found: usize,
        expected: usize,
    ) -> Result<(), Self> {
        if found == expected { Ok(()) } else { Err(Self::Ragged { layer, what, found, expected }) }
    }

    pub(crate) fn check_same(
        what: &'static str,
        placed: usize,
        expected: usize,
    ) -> Result<(), Self> {
        if placed == expected { Ok(()) } else { Err(Self::Mismatch { what, placed, expected }) }
    }
}
