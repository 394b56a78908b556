//! A prefix cache that keeps one run of tokens, which is enough to share a system prompt.

use batchloom_runtime::{
    pool_alloc::{Full, Held, PageCount, PoolId},
    prefix_cache::{
        Bundle, Holder, Key, Layout, Listing, Lock, Namespace, Offer, Pools, Prefix, PrefixCache,
        Token, Totals,
    },
};

#[derive(Debug)]
pub(crate) struct OnePrompt {
    layout: Layout,
    pages: Held<Full>,
    /// Each page's tokens, and how many locks cover it.
    entries: Vec<(Vec<Token>, u32)>,
    is_invalid: bool,
}

impl OnePrompt {
    pub(crate) fn new(layout: Layout) -> Self {
        Self { layout, pages: Held::new(), entries: Vec::new(), is_invalid: false }
    }

    /// The key's tokens page by page, unless more than its tokens decides whom it may share with.
    fn shareable<'a>(&self, key: Key<'a>) -> impl Iterator<Item = &'a [Token]> + use<'a> {
        let shares =
            !self.is_invalid && *key.namespace == Namespace::default() && key.media.is_empty();
        (if shares { key.tokens } else { &[] }).chunks_exact(self.layout.page.get() as usize)
    }

    /// Locks cover the run from its start, so the unlocked pages are its tail.
    fn locked(&self) -> PageCount {
        PageCount(self.entries.partition_point(|&(_, locks)| locks > 0) as u32)
    }
}

impl PrefixCache for OnePrompt {
    fn layout(&self) -> Layout {
        self.layout
    }

    fn probe(&self, key: Key<'_>, limit: PageCount) -> PageCount {
        let equal = self.shareable(key).zip(&self.entries).take_while(|(page, it)| *page == it.0);
        limit.min(PageCount(equal.count() as u32))
    }

    fn lock(&mut self, key: Key<'_>, limit: PageCount) -> Prefix {
        let (mut prefix, hit) = (Prefix::empty(0), self.probe(key, limit).as_usize());
        prefix.path.ids.extend(&self.pages.raw()[..hit]);
        self.entries[..hit].iter_mut().for_each(|(_, locks)| *locks += 1);
        prefix
    }

    /// Takes only pages that continue the whole run, so there are never duplicates to return.
    fn insert(&mut self, prefix: &mut Prefix, key: Key<'_>, offer: Offer<'_>) -> Bundle {
        if prefix.pages() == self.pages.len() {
            let new = self.shareable(key).take(offer.end.as_usize()).skip(self.entries.len());
            self.entries.extend(new.map(|tokens| (tokens.to_vec(), 1)));
            let pages =
                offer.pages.split_front(PageCount(self.entries.len() as u32) - prefix.pages());
            prefix.path.ids.extend(pages.raw());
            self.pages.append(pages).expect("all pages come from one pool");
        }
        Bundle::default()
    }

    fn unlock(&mut self, lock: Lock, _: &mut Pools) {
        self.entries[..lock.ids.len()].iter_mut().for_each(|(_, locks)| *locks -= 1);
    }

    fn evict(&mut self, _: PoolId, count: u32, pools: &mut Pools) {
        let keep = self.pages.len().saturating_sub(PageCount(count)).max(self.locked());
        self.entries.truncate(keep.as_usize());
        pools.full.free(self.pages.split_off(keep)).expect("all pages come from one pool");
    }

    /// For good: a fuller cache would start a new run once the old sequences had ended.
    fn invalidate(&mut self, namespace: Option<&Namespace>, _: &mut Pools) {
        self.is_invalid |= namespace.is_none_or(|it| *it == Namespace::default());
    }

    fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        totals.protected[PoolId::Full] = self.locked().0;
        totals.evictable[PoolId::Full] = (self.pages.len() - self.locked()).0;
        totals
    }

    fn list(&self, visit: &mut Listing<'_>) {
        for (&page, &(_, locks)) in self.pages.raw().iter().zip(&self.entries) {
            visit(PoolId::Full, Holder::Cache { node: page, locks }, &[page]);
        }
    }
}
