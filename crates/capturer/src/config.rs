//! Settings, and the sizes that follow from them before anything is allocated.

use std::ops::Range;

use crate::{Kind, Layout, narrow, store::Store};

/// What a [`Capturer`](crate::Capturer) is created from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Config {
    /// The server's switch. Leave it off for a draft model, and on ranks that send no output.
    pub enabled: bool,
    /// The model's choices.
    pub layout: Layout,
    /// One more than the highest slot that the allocator can give out, page 0 included.
    pub slots: u32,
    /// Slots in a page. Page 0 is padding.
    pub page_tokens: u32,
    /// The most tokens in one step on this rank; see [`StepLimits`].
    pub max_step_tokens: u32,
    /// Steps begun and not yet committed: 2 with overlap, else 1.
    pub steps_in_flight: u32,
    /// Data-parallel attention ranks whose tokens a layer may pass together.
    pub dp_size: usize,
    /// The attention tensor-parallel size. The indexer needs 1.
    pub attention_tp_size: usize,
    /// Covers the [`Footprint`]; open requests share what is left.
    pub budget_bytes: u64,
    /// How many slots keep a row for later prefix hits. By default every slot does for experts,
    /// and the indexer takes half of the budget that staging leaves.
    pub pool_rows: Option<u32>,
    /// Count each expert's tokens at commit. It has no effect on the indexer.
    pub count_load: bool,
}

impl Config {
    /// Capture on one rank with overlap, within 16 GiB.
    pub fn new(layout: Layout, slots: u32, page_tokens: u32, max_step_tokens: u32) -> Self {
        Self {
            enabled: true,
            layout,
            slots,
            page_tokens,
            max_step_tokens,
            steps_in_flight: 2,
            dp_size: 1,
            attention_tp_size: 1,
            budget_bytes: 16 << 30,
            pool_rows: None,
            count_load: false,
        }
    }

    /// The memory that a capturer would take. Sizes saturate.
    pub fn footprint(&self) -> Footprint {
        let bytes = |rows: u64| rows.saturating_mul(self.layout.row_bytes() as u64);
        let (kept, staged) = (self.kept_rows(), self.staged_rows());
        Footprint {
            ids_bytes: bytes(kept),
            staging_bytes: bytes(staged).saturating_add(self.tiles_bytes()),
            index_bytes: Store::index_bytes(self.slots, kept.saturating_add(staged))
                .saturating_add(8 * self.load_len() as u64),
        }
    }

    pub(crate) fn load_len(&self) -> usize {
        let counted = self.count_load && self.layout.kind() == Kind::RoutedExperts;
        if counted { self.layout.load_len() } else { 0 }
    }

    fn tiles_bytes(&self) -> u64 {
        let step_bytes = narrow::tiles_bytes(&self.layout, self.max_step_tokens as usize);
        (step_bytes as u64).saturating_mul(self.steps_in_flight.into())
    }

    pub(crate) fn staged_rows(&self) -> u64 {
        u64::from(self.max_step_tokens) * u64::from(self.steps_in_flight)
    }

    pub(crate) fn kept_rows(&self) -> u64 {
        let wanted = match (self.pool_rows, self.layout.kind()) {
            (Some(rows), _) => rows.into(),
            (None, Kind::RoutedExperts) => u64::MAX,
            (None, Kind::Indexer) => {
                let row_bytes = self.layout.row_bytes() as u64 + Store::index_bytes(0, 1);
                let fixed = Store::index_bytes(self.slots, 0).saturating_add(self.tiles_bytes());
                let budget = self.budget_bytes.saturating_sub(fixed);
                (budget / row_bytes).saturating_sub(self.staged_rows()) / 2
            }
        };
        wanted.min(self.slots.into())
    }
}

/// The memory that a capturer holds for its whole life.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Footprint {
    /// Committed rows.
    pub ids_bytes: u64,
    /// Rows of the steps in flight.
    pub staging_bytes: u64,
    /// The map between slots and rows, and the load counters.
    pub index_bytes: u64,
}

impl Footprint {
    /// What is checked against the budget.
    pub fn total_bytes(&self) -> u64 {
        self.ids_bytes.saturating_add(self.staging_bytes).saturating_add(self.index_bytes)
    }
}

/// The scheduler's limits that bound the size of a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StepLimits {
    /// The prefill chunk, or `None` if prompts are not chunked.
    pub chunk_tokens: Option<u32>,
    /// The budget of a prefill batch, which one long prompt may exceed when unchunked.
    pub prefill_tokens: u32,
    /// The longest sequence.
    pub context_tokens: u32,
    /// KV slots.
    pub slots: u32,
    /// The most requests in a decode batch.
    pub max_running: u32,
    /// Tokens that a decode step verifies per request: 1 without speculation.
    pub tokens_per_decode: u32,
    /// The attention-TP size if batches are padded to a multiple of it, else 1.
    pub align_tokens: u32,
}

impl StepLimits {
    /// The value for [`Config::max_step_tokens`].
    pub fn max_step_tokens(&self) -> u32 {
        let unchunked = self.prefill_tokens.max(self.context_tokens).min(self.slots);
        let decode = self.max_running.saturating_mul(self.tokens_per_decode.max(1));
        let tokens = self.chunk_tokens.unwrap_or(unchunked).max(decode);
        tokens.checked_next_multiple_of(self.align_tokens.max(1)).unwrap_or(u32::MAX)
    }
}

/// Which of a model's layers run an indexer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IndexerLayers<'a> {
    /// This many, as in DeepSeek V3.2. A layer that reuses a selection passes it again.
    All(usize),
    /// Those with a compression ratio of 4, as in DeepSeek V4; one ratio per model layer.
    Compressed(&'a [u32]),
}

impl IndexerLayers<'_> {
    /// The layer count for [`Layout::indexer`].
    pub fn count(self) -> usize {
        match self {
            Self::All(layers) => layers,
            Self::Compressed(ratios) => ratios.iter().filter(|&&ratio| ratio == 4).count(),
        }
    }

    /// The number under which a model layer is captured, if it has an indexer.
    pub fn index(self, model_layer: usize) -> Option<usize> {
        match self {
            Self::All(layers) => (model_layer < layers).then_some(model_layer),
            Self::Compressed(ratios) => (*ratios.get(model_layer)? == 4)
                .then(|| IndexerLayers::Compressed(&ratios[..model_layer]).count()),
        }
    }
}

/// Where this rank's tokens lie in the matrix that a layer passes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RankSlice<'a> {
    /// At the top: no data-parallel attention, all-to-all dispatch, or the indexer.
    Local,
    /// After the tokens of lower ranks: data-parallel attention outside a graph.
    Packed {
        /// This rank.
        rank: usize,
        /// Each rank's token count.
        tokens: &'a [usize],
    },
    /// At a fixed stride: data-parallel attention in a replayed graph.
    Padded {
        /// This rank.
        rank: usize,
        /// The batch size that every rank is padded to.
        batch_tokens: usize,
    },
}

impl RankSlice<'_> {
    /// The rows of a rank that has `own_tokens`, or `None` if that contradicts the slice.
    pub fn rows(self, own_tokens: usize) -> Option<Range<usize>> {
        let start = match self {
            Self::Local => 0,
            Self::Packed { rank, tokens } if tokens.get(rank) == Some(&own_tokens) => {
                tokens[..rank].iter().try_fold(0, |sum: usize, &count| sum.checked_add(count))?
            }
            Self::Padded { rank, batch_tokens } if own_tokens <= batch_tokens => {
                rank.checked_mul(batch_tokens)?
            }
            _ => return None,
        };
        Some(start..start.checked_add(own_tokens)?)
    }
}
