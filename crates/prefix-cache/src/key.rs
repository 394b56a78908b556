//! What a cached prefix is looked up by.

use std::borrow::Cow;

use batchloom_pool_alloc::TokenCount;

/// A token id.
pub type Token = u32;

/// Requests share a page only when every part of their namespaces that covers it is equal.
///
/// The parts are never joined into one string, and an absent part differs from an empty one.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Namespace {
    /// Keeps tenants apart.
    pub salt: Option<Box<str>>,
    /// Where the salt begins. Pages wholly before it are shared with requests that have no salt.
    pub salt_from: TokenCount,
    /// The LoRA adapter that the KV was computed with.
    pub adapter: Option<Box<str>>,
    /// The version of the weights that the KV was computed with.
    pub weights: u64,
}

impl Namespace {
    /// Whether invalidating this namespace can affect pages of `other`: it is `other` whatever its
    /// `salt_from`, or it has no salt and `other` continues it.
    pub fn includes(&self, other: &Self) -> bool {
        (&self.adapter, self.weights) == (&other.adapter, other.weights)
            && (self.salt == other.salt || (self.salt.is_none() && other.salt_from.0 > 0))
    }

    /// Whether the salt covers any of the first `len` tokens.
    fn salts(&self, len: TokenCount) -> bool {
        self.salt.is_some() && self.salt_from < len
    }

    /// The namespace of the pages before the salt begins.
    pub(crate) fn unsalted(&self) -> Self {
        Self { adapter: self.adapter.clone(), weights: self.weights, ..Self::default() }
    }

    /// The namespace of the pages from there on, wherever that is.
    pub(crate) fn salted(&self) -> Cow<'_, Self> {
        match self.salt_from {
            TokenCount(0) => Cow::Borrowed(self),
            _ => Cow::Owned(Self { salt_from: TokenCount(0), ..self.clone() }),
        }
    }

    /// The namespace of a page whose KV depends on the first `len` tokens.
    pub(crate) fn at(&self, len: TokenCount) -> Self {
        if self.salts(len) { self.salted().into_owned() } else { self.unsalted() }
    }

    /// Whether both give the same KV for the same `len` tokens.
    fn agrees_with(&self, other: &Self, len: TokenCount) -> bool {
        let salt = |of: &Self| of.salts(len).then_some(of.salt_from);
        (&self.adapter, self.weights, salt(self)) == (&other.adapter, other.weights, salt(other))
            && (!self.salts(len) || self.salt == other.salt)
    }
}

/// Placeholder tokens that stand for an image or other media. No hit passes the start of a span
/// unless the cached span is equal.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct MediaSpan {
    /// The position of the first placeholder.
    pub start: TokenCount,
    /// The number of placeholders.
    pub len: TokenCount,
    /// Identifies the content. It is compared whole.
    pub digest: Box<[u8]>,
}

/// A sequence's tokens, and everything else that its KV depends on.
#[derive(Debug, Clone, Copy)]
pub struct Key<'a> {
    /// The prompt, followed by any output.
    pub tokens: &'a [Token],
    /// Whom the pages may be shared with.
    pub namespace: &'a Namespace,
    /// Media among the tokens.
    pub media: &'a [MediaSpan],
}

impl<'a> Key<'a> {
    /// Plain text in the default namespace.
    pub fn new(tokens: &'a [Token]) -> Self {
        static DEFAULT: Namespace =
            Namespace { salt: None, salt_from: TokenCount(0), adapter: None, weights: 0 };
        Self { tokens, namespace: &DEFAULT, media: &[] }
    }

    /// Whether both keys have `len` tokens and give the same KV for them.
    pub fn agrees_with(&self, other: &Key<'_>, len: TokenCount) -> bool {
        let Some(last) = len.as_usize().checked_sub(1) else {
            return self.namespace.agrees_with(other.namespace, TokenCount(1));
        };
        // Most pairs differ, and the last token says so without a walk from the start.
        self.tokens.get(last).is_some_and(|token| other.tokens.get(last) == Some(token))
            && self.namespace.agrees_with(other.namespace, len)
            && self.media_before(len).eq(other.media_before(len))
            && self.tokens[..last] == other.tokens[..last]
    }

    fn media_before(&self, end: TokenCount) -> impl Iterator<Item = &MediaSpan> {
        self.media.iter().filter(move |span| span.start < end)
    }
}
