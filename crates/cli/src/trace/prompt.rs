//! A prompt whose tokens are made up only when they are needed.

use std::{ops::Range, sync::Arc};

use batchloom_pool_alloc::{PageSize, TokenCount};
use batchloom_prefix_cache::Token;

/// Made-up tokens lie in `2^30..2^31`: above any vocabulary, and above the simulated outputs.
const MADE_UP: Token = 1 << 30;

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct TracePrompt {
    /// The tokens themselves, or with `block`, one number for each block.
    items: Arc<[u32]>,
    block: Option<PageSize>,
    len: TokenCount,
}

impl TracePrompt {
    pub(super) fn from_tokens(tokens: Arc<[Token]>) -> Self {
        Self { len: TokenCount::of(&tokens), items: tokens, block: None }
    }

    /// `blocks` are numbers below 2^30, one for each `block` tokens of `len`.
    pub(super) fn from_blocks(blocks: Arc<[u32]>, block: PageSize, len: TokenCount) -> Self {
        debug_assert_eq!(blocks.len(), block.pages_for(len).as_usize());
        Self { items: blocks, block: Some(block), len }
    }

    pub(crate) fn len(&self) -> TokenCount {
        self.len
    }

    /// Appends the tokens. Equal blocks give equal tokens; others differ from the first token on.
    pub(crate) fn write(&self, into: &mut Vec<Token>) {
        self.write_part(0..self.len.0, into);
    }

    /// Appends the tokens at these positions, which must exist.
    pub(crate) fn write_part(&self, Range { start, end }: Range<u32>, into: &mut Vec<Token>) {
        let Some(block) = self.block.map(PageSize::get) else {
            return into.extend_from_slice(&self.items[start as usize..end as usize]);
        };
        into.reserve((end - start) as usize);
        for index in start / block..end.div_ceil(block) {
            // An odd multiplier permutes the numbers, so blocks do not look like shifted copies.
            let first = MADE_UP | (self.items[index as usize].wrapping_mul(0x9E37_79B1) % MADE_UP);
            let offsets = start.saturating_sub(index * block)..block.min(end - index * block);
            into.extend(offsets.map(|offset| first ^ offset));
        }
    }
}
