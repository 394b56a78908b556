//! A careless but legal engine, which checks each answer of the manager against device memory.

use std::{
    collections::{HashMap, VecDeque},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
};

use batchloom_pool_alloc::{PageId, PoolId, TokenCount};
use batchloom_prefix_cache::{
    Holder, Key, KvManager, MediaSpan, Namespace, Sequence, SequenceError, Token,
};

use crate::{
    books::{Books, is_obtainable},
    device::{Device, Work},
};

#[derive(Debug, Clone)]
pub(crate) struct Request {
    /// The prompt, then what it would generate.
    pub tokens: Vec<Token>,
    pub prompt: usize,
    pub namespace: Namespace,
    pub media: Vec<MediaSpan>,
    pub priority: Option<i32>,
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
    /// Stands for its namespace as that was when the request started.
    origin: u64,
}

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
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

fn count(len: usize) -> TokenCount {
    TokenCount(len as u32)
}

impl Engine {
    pub(crate) fn new(kv: KvManager) -> Self {
        let (device, epochs) = (Device::new(*kv.layout()), HashMap::new());
        Self { kv, device, running: Vec::new(), in_flight: VecDeque::new(), epochs, next_id: 0 }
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

    fn origin(&self, namespace: &Namespace) -> u64 {
        hash((namespace, self.epochs.get(&Some(namespace.clone())), self.epochs.get(&None)))
    }

    /// What each position's KV depends on, hashed.
    fn stamps(&self, request: &Request, origin: u64) -> Vec<u64> {
        let ahead = usize::from(self.kv.layout().bigram);
        let stamp = |at: usize| {
            let media = request.media.iter().filter(|span| span.start.as_usize() <= at + ahead);
            hash((origin, &request.tokens[..=at + ahead], Vec::from_iter(media)))
        };
        (0..request.tokens.len() - 1).map(stamp).collect()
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
            let shared = if self.kv.cache().shares() { whole } else { 0 };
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
        *self.epochs.entry(namespace).or_default() += 1;
    }
}
