//! Changes to the cached KV pages, for routers and offload tiers.

use crate::{MediaSpan, Namespace, Token};

/// One change. A page's hash covers its namespace and all tokens and media up to its end, and is
/// equal in every process with the same layout.
///
/// Only full-attention pages are reported. A missing window or state can make a hit shorter.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event {
    /// A run of pages can be matched from now on.
    Stored {
        /// One for each page, in order.
        hashes: Vec<u64>,
        /// The page before the run, which has been reported already, unless the run starts a prompt.
        parent: Option<u64>,
        /// The pages' tokens.
        tokens: Vec<Token>,
        /// Who may hit these pages; `salt_from` is zero. A consumer that hashes the tokens itself
        /// must take this and `media` in, or private pages will look shared.
        namespace: Namespace,
        /// The spans that the first page is the first to depend on. No others begin in the run.
        media: Vec<MediaSpan>,
    },
    /// These pages can no longer be matched. No page goes before those that continue it.
    Removed {
        /// One for each page, the deepest first.
        hashes: Vec<u64>,
    },
    /// Nothing can be matched.
    Cleared,
}
