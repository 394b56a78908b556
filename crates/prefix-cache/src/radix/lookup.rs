//! Follows a key down the tree without changing it.

use std::{
    borrow::Cow,
    hash::{BuildHasher, Hash, Hasher},
};

use batchloom_pool_alloc::{PageCount, TokenCount};

use super::{
    RadixCache,
    node::{Edge, NodeId},
};
use crate::{Key, MediaSpan, Namespace, Token};

/// The result of a lookup. Depths are in pages from the root.
pub(super) struct Match {
    /// The node in which, or at whose end, `usable` lies.
    pub(super) node: NodeId,
    /// The deepest point from which a sequence could go on.
    pub(super) usable: u32,
    /// How far the tokens agree.
    pub(super) matched: u32,
}

/// A key, and for one that is salted part of the way, the first salted page and the salt's root.
#[derive(Clone, Copy)]
pub(super) struct Route<'k> {
    pub(super) key: Key<'k>,
    salt: Option<(u32, NodeId)>,
}

impl Route<'_> {
    /// The salt's root, if the salt begins at `page`.
    pub(super) fn salt_at(&self, page: u32) -> Option<NodeId> {
        self.salt.filter(|&(first, _)| first == page).map(|(_, root)| root)
    }
}

impl<S: BuildHasher> RadixCache<S> {
    /// The index of the first token of a page.
    #[inline]
    pub(super) fn offset(&self, pages: u32) -> usize {
        pages as usize * self.layout.page.get() as usize
    }

    /// How many tokens identify a run of `pages`.
    #[inline]
    pub(super) fn key_len(&self, pages: u32) -> usize {
        self.offset(pages) + usize::from(self.layout.bigram)
    }

    /// The first page whose KV depends on the token at `position`.
    fn page_of(&self, position: TokenCount) -> u32 {
        position.0.saturating_sub(self.layout.bigram.into()) / self.layout.page.get()
    }

    pub(super) fn salt_page(&self, key: Key<'_>) -> u32 {
        self.page_of(key.namespace.salt_from)
    }

    /// The namespace of the key's first page and, if that differs, of its salted pages.
    pub(super) fn namespaces<'k>(
        &self,
        key: Key<'k>,
    ) -> (Cow<'k, Namespace>, Option<Cow<'k, Namespace>>) {
        if key.namespace.salt.is_some() && self.salt_page(key) > 0 {
            (Cow::Owned(key.namespace.unsalted()), Some(key.namespace.salted()))
        } else {
            (key.namespace.salted(), None)
        }
    }

    pub(super) fn route<'k>(&self, key: Key<'k>, salt: Option<NodeId>) -> Route<'k> {
        Route { key, salt: salt.map(|root| (self.salt_page(key), root)) }
    }

    pub(super) fn media_in<'k>(
        &self,
        key: Key<'k>,
        page: u32,
    ) -> impl Iterator<Item = &'k MediaSpan> {
        key.media.iter().filter(move |span| self.page_of(span.start) == page)
    }

    /// Where a node that starts at `start` must end at the latest: before the next span or the salt,
    /// or at `limit`.
    pub(super) fn run_end(&self, route: Route<'_>, start: u32, limit: u32) -> u32 {
        let pages = route.key.media.iter().map(|span| self.page_of(span.start));
        let pages = pages.chain(route.salt.map(|(first, _)| first));
        pages.filter(|&page| page > start).fold(limit, u32::min)
    }

    /// The hash of the edge from `parent` to a node that begins with `tokens`, `media` and `salt`.
    pub(super) fn edge_hash<'k>(
        &self,
        parent: NodeId,
        tokens: &[Token],
        media: impl Iterator<Item = &'k MediaSpan>,
        salt: Option<NodeId>,
    ) -> u64 {
        let mut hasher = self.roots.hasher().build_hasher();
        hasher.write_u32(parent.0);
        hasher.write(bytemuck::cast_slice(&tokens[..self.key_len(1)]));
        media.for_each(|span| span.hash(&mut hasher));
        salt.into_iter().for_each(|root| hasher.write_u32(root.0));
        Edge::widen(hasher.finish() as u32)
    }

    /// The child of `parent` that `route` enters before `limit`, and how many of its pages agree.
    #[inline]
    pub(super) fn descend(
        &self,
        parent: NodeId,
        route: Route<'_>,
        limit: u32,
    ) -> Option<(NodeId, u32)> {
        let start = self.nodes[parent].end;
        if start >= limit || self.nodes[parent].children == 0 {
            return None;
        }
        let (key, salt, end) = (route.key, route.salt_at(start), self.run_end(route, start, limit));
        let tokens = &key.tokens[self.offset(start)..self.key_len(end)];
        let first = self.key_len(1);
        let hash = self.edge_hash(parent, tokens, self.media_in(key, start), salt);
        let &Edge { child, .. } = self.edges.find(hash, |&Edge { child, .. }| {
            let node = &self.nodes[child];
            (node.parent, node.salt) == (Some(parent), salt)
                && node.tokens[..first] == tokens[..first]
                && node.media.iter().eq(self.media_in(key, start))
        })?;
        let common = first + common_len(&self.nodes[child].tokens[first..], &tokens[first..]);
        Some((child, (common - self.key_len(0)) as u32 / self.layout.page.get()))
    }

    pub(super) fn longest_match(&self, root: NodeId, route: Route<'_>, limit: PageCount) -> Match {
        let keyed = route.key.tokens.len().saturating_sub(self.key_len(0)) / self.offset(1);
        let limit = keyed.min(limit.as_usize()) as u32;
        let window = self.layout.window_pages().map_or(0, |pages| pages.0);
        let mut found = Match { node: root, usable: 0, matched: 0 };
        // The depth from which the path so far has all its window pages.
        let mut live_from = 0;
        let mut parent = root;
        while let Some((child, common)) = self.descend(parent, route, limit) {
            let node = &self.nodes[child];
            found.matched += common;
            if node.window.len() < node.pages.len() {
                live_from = found.matched.min(node.end - node.window.len().0);
            }
            let whole = common == node.len();
            let has_window = live_from <= found.matched.saturating_sub(window);
            let has_state = self.layout.states.is_none() || (whole && node.state.is_some());
            if has_window && has_state {
                (found.node, found.usable) = (child, found.matched);
            }
            if !whole {
                break;
            }
            parent = child;
        }
        found
    }
}

/// The length of the common prefix.
fn common_len(a: &[Token], b: &[Token]) -> usize {
    // Whole blocks compare as `memcmp`, which is vectorised for this processor.
    let len = a.len().min(b.len());
    [512, 16, 1].into_iter().fold(0, |equal, block| {
        let blocks = a[equal..len].chunks(block).zip(b[equal..len].chunks(block));
        equal + blocks.take_while(|(a, b)| a == b).map(|(a, _)| a.len()).sum::<usize>()
    })
}
