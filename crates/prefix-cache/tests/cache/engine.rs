//! A careless but legal engine, which checks each answer of the manager against device memory.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::Duration,
};

use batchloom_pool_alloc::{PageId, PoolId, TokenCount};
use batchloom_prefix_cache::{
    Holder, Key, KvManager, MediaSpan, Namespace, PinError, Sequence, SequenceError, Token,
};

use crate::{
    books::{Books, is_obtainable},
    device::{Device, Work},
    index::{self, Index},
    rig::hash,
};

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Request {
    /// The prompt, then what it would generate.
    pub tokens: Vec<Token>,
    pub prompt: usize,
    pub namespace: Namespace,
    pub media: Vec<MediaSpan>,
    pub priority: Option<i32>,
    pub inserts: bool,
}

impl Request {
    fn key(&self, len: usize) -> Key<'_> {
        Key { tokens: &self.tokens[..len], namespace: &self.namespace, media: &self.media }
    }
}

#[derive(Debug)]
struct Running {
    request: Request,
    sequence: Sequence,
    origin: Origin,
}

/// Stands for a namespace at one time, without its salt and with it.
type Origin = [u64; 2];

/// How a step's result is recorded.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Outcome {
    pub commit: bool,
    /// Whether the key given to `commit` has the token that the step sampled.
    pub knows_next: bool,
    pub rejected: usize,
}

#[derive(Debug)]
pub(crate) struct Engine {
    pub kv: KvManager,
    device: Device,
    running: Vec<Running>,
    /// Each step's work, and how far each sequence's result still counts.
    in_flight: VecDeque<Vec<(Work, usize)>>,
    /// How often each namespace, and everything, has been invalidated.
    epochs: HashMap<Option<Namespace>, u32>,
    next_id: u64,
    /// Every key that may have put pages into the cache.
    committed: Vec<Request>,
    index: Option<Index>,
    /// Each pin's deadline, its request, and the stamps of what it covers.
    pins: BTreeMap<u64, (Duration, Request, Vec<u64>)>,
}

fn count(len: usize) -> TokenCount {
    TokenCount(len as u32)
}

impl Engine {
    pub(crate) fn new(mut kv: KvManager) -> Self {
        kv.set_pin_percent(50);
        let (device, epochs) = (Device::new(*kv.layout()), HashMap::new());
        Self {
            kv,
            device,
            running: Vec::new(),
            in_flight: VecDeque::new(),
            epochs,
            next_id: 0,
            committed: Vec::new(),
            index: None,
            pins: BTreeMap::new(),
        }
    }

    pub(crate) fn running(&self) -> usize {
        self.running.len()
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    pub(crate) fn audit(&self) -> Books {
        let books = Books::audit(&self.kv, self.running.iter().map(|it| &it.sequence));
        self.in_flight.iter().flatten().for_each(|(work, _)| work.assert_out_of_reach(&books));
        books
    }

    fn origin(&self, namespace: &Namespace) -> Origin {
        let unsalted = Namespace { salt: None, ..namespace.clone() };
        [&unsalted, namespace].map(|namespace| {
            let namespace = Namespace { salt_from: TokenCount(0), ..namespace.clone() };
            hash((self.epochs.get(&Some(namespace.clone())), self.epochs.get(&None), namespace))
        })
    }

    /// The first page that the salt covers, if there is a salt.
    fn salt_page(&self, namespace: &Namespace) -> Option<usize> {
        let layout = self.kv.layout();
        let from = namespace.salt.as_ref().map(|_| namespace.salt_from.0)?;
        Some((from.saturating_sub(layout.bigram.into()) / layout.page.get()) as usize)
    }

    /// What each position's KV depends on, hashed.
    fn stamps(&self, request: &Request, [unsalted, salted]: Origin) -> Vec<u64> {
        let layout = self.kv.layout();
        let (ahead, salt_page) = (usize::from(layout.bigram), self.salt_page(&request.namespace));
        let stamp = |at: usize| {
            let origin = match salt_page.filter(|&first| first <= at / layout.page.get() as usize) {
                None => (unsalted, 0, 0),
                Some(0) => (0, salted, 0),
                Some(first) => (unsalted, salted, first),
            };
            let media = request.media.iter().filter(|span| span.start.as_usize() <= at + ahead);
            hash((origin, &request.tokens[..=at + ahead], Vec::from_iter(media)))
        };
        (0..request.tokens.len() - 1).map(stamp).collect()
    }

    /// Feeds the events to the index, and checks that it has what the cache has. Invalidated pages
    /// linger in the cache under their locks, so they are told apart by the keys committed so far.
    pub(crate) fn follow_events(&mut self) {
        let events = self.kv.take_events();
        if self.index.is_none() {
            return assert_eq!(events, []);
        }
        let layout = *self.kv.layout();
        let (page, cached) =
            (layout.page.get() as usize, self.device.cached(&self.audit(), PoolId::Full));
        let mut expected = BTreeMap::new();
        for request in &self.committed {
            let stamps = self.stamps(request, self.origin(&request.namespace));
            let (mut path, salt_page) = (Vec::new(), self.salt_page(&request.namespace));
            for (index, stamps) in stamps.chunks_exact(page).enumerate() {
                let salt =
                    salt_page.filter(|&first| first <= index).and(request.namespace.salt.clone());
                let namespace =
                    Namespace { salt, salt_from: TokenCount(0), ..request.namespace.clone() };
                let begins = |span: &&MediaSpan| {
                    span.start.as_usize().saturating_sub(layout.bigram.into()) / page == index
                };
                let media: Vec<_> = request.media.iter().filter(begins).cloned().collect();
                path.push(index::page(&request.tokens[index * page..][..page], &namespace, &media));
                if !cached.contains(&stamps[page - 1]) {
                    break;
                }
                expected.insert(stamps[page - 1], path.clone());
            }
        }
        let index = self.index.get_or_insert_default();
        events.into_iter().for_each(|event| index.apply(event, page));
        index.assert_holds(expected.into_values().collect());
    }

    pub(crate) fn start_events(&mut self) {
        assert!(self.kv.start_events());
        self.index.get_or_insert_default();
    }

    pub(crate) fn pin(&mut self, id: u64, request: &Request, until: Duration) {
        let (before, page) = (self.audit(), self.kv.layout().page.get() as usize);
        let stamps = self.stamps(request, self.origin(&request.namespace));
        let keyed = request.prompt.saturating_sub(self.kv.layout().bigram.into());
        let best = self.device.best_hit(&before, &stamps, keyed / page);
        let pinned = self.kv.pinned();
        match self.kv.pin(id, request.key(request.prompt), until) {
            Ok(len) => {
                assert_eq!(len, count(best));
                self.pins.insert(id, (until, request.clone(), stamps[..best].to_vec()));
            }
            Err(error) => {
                assert_eq!((error == PinError::NotCached, self.kv.pinned()), (best == 0, pinned));
            }
        }
    }

    pub(crate) fn expire_pins(&mut self, now: Duration) {
        self.kv.expire_pins(now);
        self.pins.retain(|_, (until, ..)| *until > now);
    }

    /// Each pin that is neither expired nor invalidated still gives its hit, and there is no other.
    pub(crate) fn check_pins(&self) {
        let (books, page) = (self.audit(), self.kv.layout().page.get() as usize);
        let mut live = Vec::new();
        for (&id, (until, request, stamps)) in &self.pins {
            if self.stamps(request, self.origin(&request.namespace)).starts_with(stamps) {
                assert_eq!(self.device.best_hit(&books, stamps, stamps.len() / page), stamps.len());
                live.push((*until, id));
            }
        }
        assert_eq!(self.kv.next_pin(), live.into_iter().min().map(|(until, id)| (id, until)));
        for pool in PoolId::ALL {
            assert!(self.kv.pinned()[pool] * 2 <= self.kv.pools().allocator(pool).total());
        }
    }

    /// Returns the hit.
    pub(crate) fn start(&mut self, request: Request) -> usize {
        let (books, origin) = (self.audit(), self.origin(&request.namespace));
        let limit = request.prompt.saturating_sub(1) / self.kv.layout().page.get() as usize;
        let best = self.device.best_hit(&books, &self.stamps(&request, origin), limit);
        assert_eq!(self.kv.probe(request.key(request.prompt)), count(best));
        assert_eq!(self.audit(), books);

        self.next_id += 1;
        let mut sequence = self.kv.match_prefix(self.next_id, request.key(request.prompt));
        assert_eq!(sequence.committed(), count(best));
        sequence.set_priority(request.priority);
        sequence.set_inserts(request.inserts);
        self.running.push(Running { request, sequence, origin });
        best
    }

    /// Reserves up to `tokens` more for a sequence, if it has any left and they fit.
    pub(crate) fn plan(&mut self, index: usize, tokens: usize) -> Option<Work> {
        let before = self.audit();
        let Running { request, sequence, origin } = &self.running[index];
        let stamps = self.stamps(request, *origin);
        let start = sequence.reserved().as_usize();
        let end = Some(stamps.len().min(start + tokens)).filter(|&end| end > start)?;
        let demand = self.kv.demand(sequence, count(end));
        let fits =
            PoolId::ALL.iter().all(|&pool| demand[pool] <= before.count(pool, is_obtainable));

        let sequence = &mut self.running[index].sequence;
        let had = sequence.owned();
        let orders = match self.kv.reserve(sequence, count(end)) {
            Ok(orders) => orders.to_vec(),
            Err(error) => {
                assert!(!fits && matches!(error, SequenceError::Exhausted(_)), "{error}");
                assert_eq!(self.audit(), before);
                return None;
            }
        };
        let layout = *self.kv.layout();
        assert_eq!(sequence.pages(), layout.page.pages_for(count(end)));
        for pool in [PoolId::Full, PoolId::Window, PoolId::Row] {
            assert_eq!(sequence.owned()[pool], had[pool] + demand[pool]);
        }
        let work = Work::new(&layout, sequence, start..end, stamps, orders);
        if layout.window.is_none() && layout.states.is_none() {
            let free = |books: &Books| books.count(PoolId::Full, |holder| holder == Holder::Free);
            let left = free(&before).saturating_sub(demand[PoolId::Full]);
            assert_eq!(free(&self.audit()), left, "only the shortfall is evicted");
        }
        Some(work)
    }

    /// Takes back a reservation whose step will not run.
    pub(crate) fn cancel(&mut self, index: usize, work: Work) {
        let sequence = &mut self.running[index].sequence;
        self.kv.truncate(sequence, count(work.positions.start)).unwrap();
    }

    pub(crate) fn launch(&mut self, step: Vec<Work>) {
        self.kv.launch();
        self.in_flight.push_back(step.into_iter().map(|work| (work, usize::MAX)).collect());
    }

    pub(crate) fn complete(&mut self, outcome: Outcome) {
        assert_eq!(self.kv.complete().is_some(), !self.in_flight.is_empty());
        for (work, valid) in self.in_flight.pop_front().into_iter().flatten() {
            self.finish(&work, valid, outcome);
        }
    }

    /// Runs one sequence's work, and records the part of it before `valid`.
    pub(crate) fn finish(&mut self, work: &Work, valid: usize, outcome: Outcome) {
        let (start, end) = (work.positions.start, work.positions.end.min(valid));
        let index = self.running.iter().position(|it| it.sequence.id() == work.sequence);
        let Some(index) = index.filter(|_| end > start) else {
            return self.device.run(work, work.positions.end);
        };
        let Running { request, sequence, .. } = &mut self.running[index];
        let is_last = sequence.reserved() == count(end) && end == work.positions.end;
        let len = if is_last { end - outcome.rejected.min(end - start - 1) } else { end };
        self.device.run(work, len);

        if outcome.commit {
            let known = len + usize::from(outcome.knows_next);
            let hit = sequence.view().shared.len();
            if !self.committed.contains(request) {
                self.committed.push(request.clone());
            }
            let mut table: Vec<PageId> = sequence.view().pages().collect();
            for swap in self.kv.commit(sequence, request.key(known), count(len)).unwrap() {
                assert_eq!(
                    std::mem::replace(&mut table[swap.entry.as_usize()], swap.new),
                    swap.old
                );
            }
            assert!(sequence.view().pages().eq(table), "the swaps must explain the new row");
            let layout = self.kv.layout();
            let whole = len.min(known - usize::from(layout.bigram)) / layout.page.get() as usize;
            let shared = if self.kv.cache().shares() && request.inserts { whole } else { hit };
            assert_eq!(sequence.view().shared.len(), shared);
        } else {
            self.kv.advance(sequence, count(len)).unwrap();
        }
        if let Some(window) = self.kv.layout().window_pages() {
            let held = sequence.window_view().end() - sequence.window_view().first;
            let ahead = sequence.pages() - self.kv.layout().page.whole_pages(count(len));
            assert!(held <= window + window + ahead, "the window does not slide");
        }
        if len < end {
            assert!(self.truncate(index, len));
        }
    }

    /// Goes back by `tokens`, if the manager allows it.
    pub(crate) fn roll_back(&mut self, index: usize, tokens: usize) {
        let sequence = &self.running[index].sequence;
        // A step in flight moves the recurrent state on, which the engine would have to undo.
        if self.kv.layout().states.is_none() || sequence.committed() == sequence.reserved() {
            self.truncate(index, sequence.reserved().as_usize().saturating_sub(tokens));
        }
    }

    fn truncate(&mut self, index: usize, len: usize) -> bool {
        let before = self.audit();
        let Running { request, sequence, .. } = &mut self.running[index];
        if let Err(error) = self.kv.truncate(sequence, count(len)) {
            assert!(count(len) < sequence.committed(), "{error}");
            assert_eq!(self.audit(), before);
            return false;
        }
        assert_eq!(sequence.pages(), self.kv.layout().page.pages_for(count(len)));
        // What comes next differs from what was taken back, so leftovers would show.
        request.tokens.iter_mut().skip(len + 1).for_each(|token| *token ^= 1);
        let steps = self.in_flight.iter_mut().flatten();
        for (_, valid) in steps.filter(|(work, _)| work.sequence == sequence.id()) {
            *valid = len.min(*valid);
        }
        true
    }

    pub(crate) fn release(&mut self, index: usize) {
        let sequence = self.running.swap_remove(index).sequence;
        let gain = self.kv.reclaimable(&sequence).unwrap().0;
        let before = self.kv.obtainable(PoolId::Full);
        self.kv.release(sequence).unwrap();
        if self.in_flight.is_empty() {
            assert_eq!(self.kv.obtainable(PoolId::Full), before + gain);
        }
    }

    pub(crate) fn invalidate(&mut self, namespace: Option<Namespace>) {
        self.kv.invalidate(namespace.as_ref());
        let namespace = namespace.map(|it| Namespace { salt_from: TokenCount(0), ..it });
        *self.epochs.entry(namespace).or_default() += 1;
    }
}
