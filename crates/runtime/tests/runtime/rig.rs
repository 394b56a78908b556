//! A runtime and a simulated worker, driven one call at a time.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use batchloom_runtime::{
    invariants::{CheckConfig, PoolFigures},
    prefix_cache::Token,
    sim::{SimOptions, SimWorker, expected_output},
    *,
};

/// `pages` of `page_size` tokens, audited on every step.
pub(crate) fn pool(pages: u32, page_size: u32) -> Settings {
    let checks = CheckConfig { audit_every: Some(1), ..CheckConfig::default() };
    Settings { page_size, capacity: Some(pages * page_size), checks, ..Settings::default() }
}

pub(crate) fn request(id: u64, prompt: Range<Token>, outputs: u32) -> Request {
    Request::new(RequestId(id), Vec::from_iter(prompt), outputs)
}

/// What the prompt gives when it runs alone.
pub(crate) fn solo(prompt: impl IntoIterator<Item = Token>, outputs: usize) -> Vec<Token> {
    expected_output(&Vec::from_iter(prompt), None).take(outputs).collect()
}

pub(crate) struct Rig {
    pub runtime: Runtime,
    pub worker: SimWorker,
    pub batch: Batch,
    pub now: Duration,
    pub done: BTreeMap<u64, Completion>,
    /// The requests in the order of their admissions.
    pub admitted: Vec<u64>,
}

impl Rig {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self::on(settings, Parts::default())
    }

    pub(crate) fn on(settings: &Settings, parts: Parts) -> Self {
        let mut worker = SimWorker::new(SimOptions { thorough: true, ..SimOptions::default() });
        let runtime = Runtime::with(settings, &worker.model(), parts).unwrap();
        worker.allocate(runtime.dimensions()).unwrap();
        let (batch, now) = (Batch::default(), Duration::ZERO);
        Self { runtime, worker, batch, now, done: BTreeMap::new(), admitted: Vec::new() }
    }

    pub(crate) fn submit(&mut self, request: Request) {
        self.runtime.submit(request, self.now).unwrap();
    }

    pub(crate) fn abort(&mut self, id: u64) {
        assert!(self.runtime.abort(RequestId(id), self.now).unwrap());
        self.collect();
    }

    /// Plans a step, and launches it if there is one.
    pub(crate) fn plan(&mut self) -> Plan {
        let plan = self.runtime.plan(&mut self.batch, self.now).unwrap();
        if plan == Plan::Step {
            self.worker.launch(&self.batch, self.runtime.hooks()).unwrap();
            let entries = self.batch.entries().iter().chain(self.batch.transfers());
            self.admitted.extend(entries.filter(|it| it.admitted).map(|it| it.request.0));
        }
        self.collect();
        plan
    }

    /// Launches a step, and returns its requests.
    pub(crate) fn launch(&mut self) -> Vec<u64> {
        assert_eq!(self.plan(), Plan::Step);
        self.batch.entries().iter().map(|entry| entry.request.0).collect()
    }

    pub(crate) fn commit(&mut self) {
        let mut output = StepOutput::default();
        self.worker.wait(&mut output).unwrap();
        self.runtime.commit(&output, self.now).unwrap();
        self.collect();
    }

    pub(crate) fn step(&mut self) -> Vec<u64> {
        let requests = self.launch();
        self.commit();
        requests
    }

    /// Runs until there are no requests, with as many steps in flight as are allowed.
    pub(crate) fn drain(&mut self) {
        for _ in 0..100_000 {
            match self.plan() {
                Plan::Step => {}
                Plan::Idle => return,
                Plan::Wait if self.runtime.steps_in_flight() > 0 => self.commit(),
                Plan::Wait => self.land_transfer(),
            }
        }
        panic!("the requests do not end");
    }

    pub(crate) fn land_transfer(&mut self) {
        self.worker
            .sleep_until(self.worker.next_transfer().expect("the runtime waits for nothing"));
        let (request, end) = self.worker.poll_transfer().unwrap().unwrap();
        self.runtime.end_transfer(request, end, self.now).unwrap();
        self.collect();
    }

    pub(crate) fn serve(&mut self, request: Request) -> &Completion {
        let id = request.id.0;
        self.submit(request);
        self.drain();
        &self.done[&id]
    }

    /// Every pool's counters, after an audit.
    pub(crate) fn pools(&mut self) -> Vec<PoolFigures> {
        self.runtime.audit().unwrap();
        self.runtime.snapshot().pools().collect()
    }

    /// Asserts that nothing is held, and returns how many KV pages are cached.
    pub(crate) fn cached_at_rest(&mut self) -> u32 {
        let pools = self.pools();
        assert!(pools.iter().all(|pool| pool.used() == 0), "{pools:?}");
        pools[0].evictable
    }

    fn collect(&mut self) {
        while let Some(completion) = self.runtime.take_completion() {
            assert!(self.done.insert(completion.id.0, completion).is_none(), "a second result");
        }
    }
}
