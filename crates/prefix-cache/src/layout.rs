//! The shape of a model's memory, which decides where a match may end.

use std::num::NonZeroU32;

use batchloom_pool_alloc::{PageCount, PageSize, PoolId, TokenCount};

/// What a sequence holds, besides one KV page for each `page` tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    /// Tokens in a page.
    pub page: PageSize,
    /// Tokens that the sliding-window layers attend to, if there are such layers.
    pub window: Option<NonZeroU32>,
    /// Set if there are recurrent layers.
    pub states: Option<StateLayout>,
    /// Whether a position's KV also depends on the next token, as an EAGLE draft model's does.
    pub bigram: bool,
}

/// Where recurrent states are saved for the cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StateLayout {
    /// The model can save a state inside a prefill at multiples of this many pages.
    pub prefill_pages: NonZeroU32,
    /// Decoding saves a state at multiples of this many pages.
    pub decode_pages: NonZeroU32,
    /// Whether saved states go to the checkpoint pool, quantised.
    pub int8: bool,
}

impl Layout {
    /// Full attention only.
    pub const fn new(page: PageSize) -> Self {
        Self { page, window: None, states: None, bigram: false }
    }

    /// Pages of window data that must precede a page boundary for a sequence to go on from it.
    pub fn window_pages(&self) -> Option<PageCount> {
        self.window.map(|tokens| self.page.pages_for(TokenCount(tokens.get())))
    }

    /// The most pages that a prompt of `len` tokens may hit. Its last token is always computed,
    /// because the first output comes from that token's logits.
    pub fn hit_limit(&self, len: TokenCount) -> PageCount {
        self.page.whole_pages(len.saturating_sub(TokenCount(1)))
    }

    /// The tokens that the KV of the first `pages` depends on.
    pub fn key_len(&self, pages: PageCount) -> TokenCount {
        TokenCount(self.page.tokens_in(pages).0.saturating_add(self.bigram.into()))
    }

    /// Whether there are windows or states.
    #[inline]
    pub(crate) fn is_hybrid(&self) -> bool {
        self.window.is_some() || self.states.is_some()
    }

    /// The pool that saved states live in.
    pub(crate) fn saved_pool(&self) -> PoolId {
        match self.states {
            Some(StateLayout { int8: true, .. }) => PoolId::Checkpoint,
            _ => PoolId::State,
        }
    }
}
