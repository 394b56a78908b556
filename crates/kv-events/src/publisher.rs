//! The engine's side of publishing: a bounded queue that never makes it wait.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use batchloom_prefix_cache::Event;

use crate::{Endpoint, Form, sockets::Sockets};

/// How long a new subscriber, or one that has seen a gap, may wait for an answer.
const POLL: Duration = Duration::from_millis(10);

/// A publisher's settings.
#[derive(Debug, Clone)]
pub struct Config {
    /// Where subscribers connect.
    pub endpoint: Endpoint,
    /// Where a subscriber that has seen a gap can ask for the whole state, by vLLM's replay protocol.
    pub replay_endpoint: Option<Endpoint>,
    /// The first frame of each message. It is empty by default.
    pub topic: String,
    /// The layout of events.
    pub form: Form,
    /// The engine's data-parallel rank.
    pub rank: u32,
    /// The most that may wait behind the batch that is being encoded. The default is 64 MiB.
    pub queue_bytes: usize,
    /// The most messages that may wait for one subscriber, which misses further ones. The default
    /// is 10,000.
    pub subscriber_messages: u16,
}

impl Config {
    /// The defaults, on this endpoint.
    pub fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoint,
            replay_endpoint: None,
            topic: String::new(),
            form: Form::default(),
            rank: 0,
            queue_bytes: 64 << 20,
            subscriber_messages: 10_000,
        }
    }
}

/// Why a publisher could not start or go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant")]
pub enum Error {
    #[error("cannot listen on {0}")]
    Bind(Endpoint, #[source] io::Error),
    #[error("cannot publish KV events")]
    Io(#[from] io::Error),
}

/// Sends one cache's events to any number of ZMQ subscribers, from a thread of its own.
///
/// ```
/// # use batchloom_kv_events::{Config, Publisher};
/// # use {batchloom_pool_alloc::*, batchloom_prefix_cache::*};
/// # let cache = RadixCache::new(Layout::new(PageSize::new(16).unwrap()), Eviction::default().policy());
/// # let mut kv = KvManager::new(Pools::new(PageCount(8)), Box::new(cache));
/// let mut publisher = Publisher::bind(&Config::new("tcp://127.0.0.1:*".parse()?))?;
/// // After each step. A `Runtime` has the same two methods.
/// publisher.publish(|from_scratch| {
///     if from_scratch {
///         kv.start_events();
///     }
///     kv.take_events()
/// });
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Publisher {
    queue: Sender<(Vec<Event>, usize)>,
    queued_bytes: Arc<AtomicUsize>,
    most_bytes: usize,
    /// The thread lacks some events, as it does at the start, so later ones are of no use to it.
    is_behind: bool,
    overflows: u64,
    endpoints: (Endpoint, Option<Endpoint>),
    thread: JoinHandle<io::Result<()>>,
}

impl Publisher {
    /// Listens, and starts the thread.
    pub fn bind(config: &Config) -> Result<Self, Error> {
        let sockets = Sockets::bind(config)?;
        let (queue, batches) = mpsc::channel();
        let queued_bytes = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&queued_bytes);
        Ok(Self {
            queue,
            queued_bytes,
            most_bytes: config.queue_bytes,
            is_behind: true,
            overflows: 0,
            endpoints: sockets.endpoints()?,
            thread: thread::Builder::new().name("kv-events".into()).spawn(move || {
                serve(sockets, &batches, &counter)
                    .inspect_err(|error| tracing::error!("KV events have stopped: {error}"))
            })?,
        })
    }

    /// Where subscribers connect, with the port that was chosen.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoints.0
    }

    /// Where they ask for the whole state, with the port that was chosen.
    pub fn replay_endpoint(&self) -> Option<&Endpoint> {
        self.endpoints.1.as_ref()
    }

    /// Queues the cache's new events, without waiting. Call it after each step, and while idle.
    ///
    /// `take` returns them. Given `true`, it must first start the cache's events afresh. That
    /// happens in the first call, and after the queue was full, as soon as it has drained.
    pub fn publish(&mut self, take: impl FnOnce(bool) -> Vec<Event>) {
        let queued = self.queued_bytes.load(Ordering::Relaxed);
        let from_scratch = self.is_behind && queued == 0;
        let events = take(from_scratch);
        self.is_behind &= !from_scratch;
        if self.is_behind || events.is_empty() {
            return;
        }
        // If a listing counted in full, that of a large cache would overflow the queue at once.
        let bytes = if from_scratch { 1 } else { events.iter().map(bytes_of).sum() };
        if queued > 0 && queued + bytes > self.most_bytes {
            self.is_behind = true;
            self.overflows += 1;
            return;
        }
        self.queued_bytes.fetch_add(bytes, Ordering::Relaxed);
        // This fails only if the thread has, which it logs and `close` reports.
        self.queue.send((events, bytes)).ok();
    }

    /// How often the queue was full, so that the whole cache had to be listed again.
    pub fn overflows(&self) -> u64 {
        self.overflows
    }

    /// Publishes for the last time, and waits until that is sent, or a second longer at most for a
    /// slow subscriber. Dropping a publisher does not wait.
    pub fn close(self, take: impl FnOnce(bool) -> Vec<Event>) -> Result<(), Error> {
        self.queue.send((take(self.is_behind), 0)).ok();
        drop(self.queue);
        Ok(self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
    }
}

fn bytes_of(event: &Event) -> usize {
    size_of::<Event>()
        + match event {
            Event::Stored { hashes, tokens, .. } => size_of_val(&**hashes) + size_of_val(&**tokens),
            Event::Removed { hashes } => size_of_val(&**hashes),
            Event::Cleared => 0,
        }
}

fn serve(
    mut sockets: Sockets,
    batches: &Receiver<(Vec<Event>, usize)>,
    queued_bytes: &AtomicUsize,
) -> io::Result<()> {
    loop {
        let batch = batches.recv_timeout(POLL);
        sockets.answer()?;
        match batch {
            Ok((events, bytes)) => {
                sockets.publish(events)?;
                queued_bytes.fetch_sub(bytes, Ordering::Relaxed);
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}
