//! What one token's row looks like.

use std::sync::Arc;

use crate::CreateError;

const MAX_LAYERS: usize = 1 << 16;
const MAX_K: usize = 1 << 20;

/// Whose choices are recorded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The logical experts that a MoE router picks.
    RoutedExperts,
    /// The earlier tokens that a sparse-attention indexer picks, or -1 for none.
    Indexer,
}

/// How one value is stored. Bytes are little-endian.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dtype {
    /// One byte.
    U8,
    /// Two bytes.
    U16,
    /// Four bytes.
    I32,
}

impl Dtype {
    /// The size of a value.
    pub fn bytes(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::U16 => 2,
            Self::I32 => 4,
        }
    }

    /// The value in `bytes`. With `sentinel`, all ones is -1 in every type.
    #[inline(always)]
    pub(crate) fn widen(self, bytes: &[u8], sentinel: bool) -> i32 {
        let shift = u8::from(sentinel);
        let shifted = match self {
            Self::U8 => i32::from(bytes[0].wrapping_add(shift)),
            Self::U16 => u16::from_le_bytes([bytes[0], bytes[1]]).wrapping_add(shift.into()).into(),
            Self::I32 => return i32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
        };
        shifted - i32::from(shift)
    }
}

/// The shape of a model's top-k choices.
///
/// A *narrowed row* is one token's `[stored layers, k]` values in [`Layout::dtype`]. The
/// indexer's -1 is all ones there, so narrowing is a plain cast once a value is known to be valid.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout {
    kind: Kind,
    layers: usize,
    stored_layers: Arc<[usize]>,
    k: usize,
    shared_experts: usize,
    limit: u32,
}

impl Layout {
    /// Routing among `experts` logical experts in `moe_layers`, which ascend. The others of the
    /// model's `layers` are dense and take no space.
    pub fn routed_experts(
        layers: usize,
        moe_layers: impl IntoIterator<Item = usize>,
        k: usize,
        experts: u32,
    ) -> Result<Self, CreateError> {
        Self::new(Kind::RoutedExperts, layers, moe_layers, k, experts)
    }

    /// Indexer choices in each of `layers`. Values are -1 or lie below `index_limit`: the context
    /// length if they are positions, or the slot count if they are KV slots.
    pub fn indexer(layers: usize, k: usize, index_limit: u32) -> Result<Self, CreateError> {
        Self::new(Kind::Indexer, layers, 0..layers, k, index_limit)
    }

    /// Accepts rows with `count` fused shared experts after the routed ones, and drops those.
    #[must_use]
    pub fn with_shared_experts(self, count: u16) -> Self {
        Self { shared_experts: count.into(), ..self }
    }

    fn new(
        kind: Kind,
        layers: usize,
        stored: impl IntoIterator<Item = usize>,
        k: usize,
        limit: u32,
    ) -> Result<Self, CreateError> {
        if layers > MAX_LAYERS {
            return Err(CreateError::TooLarge("the layer count"));
        }
        if k > MAX_K {
            return Err(CreateError::TooLarge("k"));
        }
        match limit {
            0 => return Err(CreateError::Zero("the number of ids")),
            0x8000_0000.. => return Err(CreateError::TooLarge("the number of ids")),
            _ => {}
        }
        let stored_layers = ascending_layers(stored, layers)?.into();
        Ok(Self { kind, layers, stored_layers, k, shared_experts: 0, limit })
    }

    /// Whose choices these are.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The layers of a returned row, dense ones included.
    pub fn layers(&self) -> usize {
        self.layers
    }

    /// The layers that make a choice, in the order of a narrowed row.
    pub fn stored_layers(&self) -> &[usize] {
        &self.stored_layers
    }

    /// Choices per token and layer.
    pub fn k(&self) -> usize {
        self.k
    }

    /// The extra columns that a layer may pass after its `k`.
    pub fn shared_experts(&self) -> usize {
        self.shared_experts
    }

    /// Every id lies below this.
    pub fn limit(&self) -> u32 {
        self.limit
    }

    /// The narrowest type that holds every valid value.
    pub fn dtype(&self) -> Dtype {
        match self.limit + u32::from(self.has_sentinel()) {
            ..=0x100 => Dtype::U8,
            0x101..=0x1_0000 => Dtype::U16,
            _ => Dtype::I32,
        }
    }

    /// The size of a narrowed row.
    pub fn row_bytes(&self) -> usize {
        self.stored_layers.len() * self.cell_bytes()
    }

    /// The number of load counters: `[stored layers, limit]`.
    pub fn load_len(&self) -> usize {
        self.stored_layers.len() * self.limit as usize
    }

    /// The size of one layer's part of a narrowed row.
    pub(crate) fn cell_bytes(&self) -> usize {
        self.k * self.dtype().bytes()
    }

    pub(crate) fn has_sentinel(&self) -> bool {
        self.kind == Kind::Indexer
    }
}

pub(crate) fn ascending_layers(
    chosen: impl IntoIterator<Item = usize>,
    layers: usize,
) -> Result<Vec<usize>, CreateError> {
    let mut ascending = Vec::new();
    for layer in chosen {
        if layer >= layers || ascending.last().is_some_and(|&last| last >= layer) {
            return Err(CreateError::BadLayer { layer, layers });
        }
        ascending.push(layer);
    }
    Ok(ascending)
}
