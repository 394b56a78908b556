//! The runtime on an allocator, a prefix cache and an observer that are not its own.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use batchloom_runtime::{
    invariants::{StatsObserver, StepFigures, Violation},
    pool_alloc::{Allocator, Full, Held, PageCount, PerPool, PoolId},
    prefix_cache::*,
    *,
};

use crate::rig::{Rig, pool, request, solo};

/// Hands out the highest id first.
#[derive(Debug)]
struct Highest(u32, BTreeSet<u32>);

impl Allocator for Highest {
    fn total(&self) -> u32 {
        self.0
    }

    fn available(&self) -> u32 {
        self.1.len() as u32
    }

    fn allocate(&mut self, count: u32, ids: &mut Vec<u32>) {
        ids.extend((0..count).map_while(|_| self.1.pop_last()));
    }

    fn free(&mut self, ids: &[u32]) {
        self.1.extend(ids);
    }

    fn list_free(&self, visit: &mut dyn FnMut(&[u32])) {
        self.1.iter().for_each(|&id| visit(&[id]));
    }
}

/// Caches one prefix, the first that it is offered, until that is evicted.
#[derive(Debug)]
struct OnePrefix {
    layout: Layout,
    tokens: Vec<Token>,
    pages: Held<Full>,
    locks: u32,
}

impl PrefixCache for OnePrefix {
    fn layout(&self) -> Layout {
        self.layout
    }

    fn probe(&self, key: Key<'_>, limit: PageCount) -> PageCount {
        let is_hit = key.tokens.starts_with(&self.tokens) && self.pages.len() <= limit;
        if is_hit { self.pages.len() } else { PageCount(0) }
    }

    fn lock(&mut self, key: Key<'_>, limit: PageCount) -> Prefix {
        let mut prefix = Prefix::empty(0);
        if self.probe(key, limit).0 > 0 {
            (prefix.path.ids, self.locks) = (self.pages.raw().to_vec(), self.locks + 1);
        }
        prefix
    }

    fn insert(&mut self, prefix: &mut Prefix, key: Key<'_>, offer: Offer<'_>) -> Bundle {
        if self.pages.is_empty() {
            self.tokens = key.tokens[..self.layout.page.tokens_in(offer.end).as_usize()].to_vec();
            self.pages = offer.pages.split_front(offer.end);
            *prefix = self.lock(key, offer.end);
        }
        Bundle::default()
    }

    fn unlock(&mut self, lock: Lock, _: &mut Pools) {
        self.locks -= u32::from(!lock.ids.is_empty());
    }

    fn evict(&mut self, _: PoolId, _: u32, pools: &mut Pools) {
        if self.locks == 0 {
            pools.full.free(std::mem::take(&mut self.pages)).unwrap();
        }
    }

    fn invalidate(&mut self, _: Option<&Namespace>, _: &mut Pools) {
        self.tokens = vec![Token::MAX];
    }

    fn totals(&self) -> Totals {
        let pages = PerPool::only(PoolId::Full, self.pages.len().0);
        match self.locks {
            0 => Totals { evictable: pages, ..Totals::default() },
            _ => Totals { protected: pages, ..Totals::default() },
        }
    }

    fn list(&self, visit: &mut Listing<'_>) {
        visit(PoolId::Full, Holder::Cache { node: 0, locks: self.locks }, self.pages.raw());
    }
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<(Vec<StepFigures>, usize)>>);

impl StatsObserver for Log {
    fn on_step(&mut self, figures: &StepFigures) {
        self.0.lock().unwrap().0.push(figures.clone());
    }

    fn on_violation(&mut self, _: &Violation) {
        self.0.lock().unwrap().1 += 1;
    }
}

#[test]
fn the_runtime_serves_on_a_second_implementation_of_each_trait() {
    let log = Log::default();
    let parts = Parts::default()
        .allocator(|_, total| Box::new(Highest(total, (1..=total).collect())))
        .cache(|layout| {
            Box::new(OnePrefix { layout, tokens: Vec::new(), pages: Held::new(), locks: 0 })
        })
        .observer(log.clone());
    let mut rig = Rig::on(&Settings { conservativeness: 0.0, ..pool(12, 4) }, parts);
    (0..6).for_each(|id| rig.submit(request(id, 0..9 + id as u32, 14)));
    rig.step();
    assert_eq!(rig.batch.table_updates().next().unwrap().pages[0].0, 12);
    rig.drain();
    (0..6).for_each(|id| assert_eq!(rig.done[&id].output, solo(0..9 + id as u32, 14)));
    assert_eq!(rig.serve(request(6, 50..98, 1)).output, solo(50..98, 1));
    let stats = rig.runtime.stats();
    assert_eq!((stats.hit_tokens, stats.retractions > 0), (5 * 8, true));

    let (kv, _) = rig.runtime.corrupt();
    kv.corrupt().0.rows.corrupt().allocate(1, &mut Vec::new());
    assert!(rig.runtime.audit().is_err());
    let (steps, violations) = &*log.0.lock().unwrap();
    assert_eq!(
        (steps.iter().filter(|it| it.batch_tokens > 0).count() as u64, *violations),
        (stats.steps, 1)
    );
}

#[test]
fn parts_of_the_wrong_size_are_refused() {
    let parts = Parts::default().allocator(|_, _| Box::new(Highest(1, [1].into())));
    let error = Runtime::with(&pool(8, 4), &Model::default(), parts).unwrap_err();
    assert_eq!(error.to_string(), "capacity is not the size of the allocator that was passed in");
}
