use std::{collections::BTreeSet, fs};

use batchloom_kv_events::{Config, Endpoint, Publisher};
use batchloom_prefix_cache::Event;

use crate::{events_of, stored};

const PATIENCE_MS: i32 = 30_000;

fn config() -> Config {
    let any_port: Endpoint = "0".parse().unwrap();
    Config { replay_endpoint: Some(any_port.clone()), topic: "kv".into(), ..Config::new(any_port) }
}

/// Stands in for a cache that only grows: its pages are `0..len`, in one chain.
#[derive(Default)]
struct Chain {
    len: u64,
    taken: u64,
    listings: u32,
}

impl Chain {
    fn take(&mut self, from_scratch: bool) -> Vec<Event> {
        self.listings += u32::from(from_scratch);
        let from = if from_scratch { 0 } else { self.taken };
        self.taken = self.len;
        let run = stored(from.checked_sub(1), &Vec::from_iter(from..self.len));
        from_scratch.then_some(Event::Cleared).into_iter().chain([run]).collect()
    }

    fn grow(&mut self, pages: u64, publisher: &mut Publisher) {
        self.len += pages;
        publisher.publish(|from_scratch| self.take(from_scratch));
    }
}

struct Subscriber {
    socket: zmq::Socket,
    pages: BTreeSet<u64>,
    last: Option<u64>,
}

fn connect(kind: zmq::SocketType, endpoint: &Endpoint) -> zmq::Socket {
    let socket = zmq::Context::new().socket(kind).unwrap();
    socket.set_rcvtimeo(PATIENCE_MS).unwrap();
    socket.set_rcvhwm(1).unwrap();
    socket.connect(&endpoint.to_string()).unwrap();
    socket
}

impl Subscriber {
    /// Returns once the first message has come.
    fn join(publisher: &Publisher) -> Self {
        let socket = connect(zmq::SUB, publisher.endpoint());
        socket.set_subscribe(b"").unwrap();
        let mut subscriber = Self { socket, pages: BTreeSet::new(), last: None };
        subscriber.receive();
        subscriber
    }

    /// Applies a message, and says whether it follows the one before.
    fn apply(&mut self, frames: &[Vec<u8>]) -> bool {
        let [topic, number, payload] = frames else { panic!("{} frames", frames.len()) };
        assert_eq!(topic, b"kv");
        for event in events_of(payload) {
            match event["block_hashes"].as_array() {
                Some(hashes) => self.pages.extend(hashes.iter().map(|it| it.as_u64().unwrap())),
                None => self.pages.clear(),
            }
        }
        let number = u64::from_be_bytes(number[..].try_into().unwrap());
        self.last.replace(number).is_none_or(|last| number == last + 1)
    }

    fn receive(&mut self) -> bool {
        self.apply(&self.socket.recv_multipart(0).unwrap())
    }

    fn has(&self, chain: &Chain) -> bool {
        self.pages.iter().copied().eq(0..chain.len)
    }
}

#[test]
fn a_late_subscriber_learns_everything_while_the_engine_is_idle() {
    let (mut publisher, mut chain) = (Publisher::bind(&config()).unwrap(), Chain::default());
    assert!(matches!(publisher.endpoint(), Endpoint::Tcp(it) if it.ip().is_loopback()));
    let mut early = Subscriber::join(&publisher);
    for _ in 0..5 {
        chain.grow(3, &mut publisher);
        assert!(early.receive());
    }
    assert!(early.has(&chain));
    assert!(Subscriber::join(&publisher).has(&chain));
    assert!(early.receive() && early.has(&chain));
    assert_eq!(chain.listings, 1);
}

#[test]
fn a_full_queue_drops_events_and_the_cache_is_listed_again() {
    let mut publisher = Publisher::bind(&Config { queue_bytes: 1, ..config() }).unwrap();
    let (mut subscriber, mut chain) = (Subscriber::join(&publisher), Chain::default());
    while publisher.overflows() == 0 {
        chain.grow(1, &mut publisher);
    }
    while chain.listings == 1 {
        chain.grow(0, &mut publisher);
    }
    publisher.close(|from_scratch| chain.take(from_scratch)).unwrap();
    while !subscriber.has(&chain) {
        assert!(subscriber.receive());
    }
}

/// Publishes until the subscriber, which reads one message in twenty, has missed some.
fn outrun() -> (Publisher, Chain, Subscriber) {
    let mut publisher = Publisher::bind(&Config { subscriber_messages: 1, ..config() }).unwrap();
    let (mut subscriber, mut chain) = (Subscriber::join(&publisher), Chain::default());
    subscriber.socket.set_rcvtimeo(10).unwrap();
    loop {
        (0..20).for_each(|_| chain.grow(100, &mut publisher));
        if subscriber.socket.recv_multipart(0).is_ok_and(|frames| !subscriber.apply(&frames)) {
            assert!(!subscriber.has(&chain));
            return (publisher, chain, subscriber);
        }
    }
}

#[test]
fn a_slow_subscriber_sees_a_gap_and_recovers_by_replay() {
    let (publisher, chain, mut subscriber) = outrun();
    let replay = connect(zmq::DEALER, publisher.replay_endpoint().unwrap());
    // A request that makes no sense is passed over.
    replay.send("nonsense", 0).unwrap();
    while !subscriber.has(&chain) {
        replay.send_multipart([&[][..], &0u64.to_be_bytes()], 0).unwrap();
        subscriber.apply(&replay.recv_multipart(0).unwrap()[1..]);
        assert!(subscriber.pages.iter().copied().eq(0..subscriber.pages.len() as u64));
        assert_eq!(replay.recv_multipart(0).unwrap(), [&[][..], &[], &[0xff; 8], &[]]);
    }
}

#[test]
fn a_slow_subscriber_recovers_by_subscribing_again() {
    let (_publisher, chain, mut subscriber) = outrun();
    for _ in 0..PATIENCE_MS / 10 {
        subscriber.socket.set_subscribe(b"").unwrap();
        while let Ok(frames) = subscriber.socket.recv_multipart(0) {
            subscriber.apply(&frames);
        }
        if subscriber.has(&chain) {
            return;
        }
    }
    panic!("it has {} of {} pages", subscriber.pages.len(), chain.len);
}

#[test]
fn nothing_that_is_in_use_is_taken_over() {
    let folder = tempfile::tempdir().unwrap();
    let (file, socket) = (folder.path().join("trace"), folder.path().join("socket"));
    fs::write(&file, "data").unwrap();
    let bind = |endpoint: &Endpoint| Publisher::bind(&Config::new(endpoint.clone()));
    let on_tcp = Publisher::bind(&config()).unwrap();
    let on_ipc = bind(&Endpoint::Ipc(socket)).unwrap();
    for endpoint in [&Endpoint::Ipc(file.clone()), on_tcp.endpoint(), on_ipc.endpoint()] {
        assert_eq!(bind(endpoint).unwrap_err().to_string(), format!("cannot listen on {endpoint}"));
    }
    assert_eq!(fs::read_to_string(file).unwrap(), "data");

    let endpoint = on_ipc.endpoint().clone();
    on_ipc.close(|_| Vec::new()).unwrap();
    bind(&endpoint).unwrap();
}

#[test]
fn a_listing_larger_than_the_queue_does_not_overflow_it() {
    let mut publisher = Publisher::bind(&Config { queue_bytes: 1024, ..config() }).unwrap();
    let mut chain = Chain::default();
    chain.grow(100_000, &mut publisher);
    chain.grow(1, &mut publisher);
    assert_eq!(publisher.overflows(), 0);
}
