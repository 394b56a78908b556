//! The subscribers' side of publishing: numbered messages, and the whole state for any who lack it.

use std::{io, path::Path};

use batchloom_prefix_cache::Event;
use zmq::{Context, DONTWAIT, Socket, SocketType};

use crate::{Config, Encoder, Endpoint, Error};

const LINGER_MS: i32 = 1000;
/// Peers send only topics and sequence numbers.
const MOST_BYTES_FROM_PEER: i64 = 1 << 16;
/// Each answer is a snapshot and an end mark, so few of them may wait.
const REPLAY_MESSAGES: i32 = 8;
const END_OF_REPLAY: [u8; 8] = [0xff; 8];
const SUBSCRIBE: u8 = 1;

pub(crate) struct Sockets {
    /// XPUB, which is a PUB that shows each subscription.
    events: Socket,
    replay: Option<Socket>,
    topic: Vec<u8>,
    encoder: Encoder,
    sent: u64,
}

impl Sockets {
    pub(crate) fn bind(config: &Config) -> Result<Self, Error> {
        let context = Context::new();
        let listen = |kind, endpoint: &Endpoint, messages| {
            listen(&context, kind, endpoint, messages)
                .map_err(|error| Error::Bind(endpoint.clone(), error))
        };
        // To ZMQ, 0 means no limit.
        let events = listen(zmq::XPUB, &config.endpoint, config.subscriber_messages.max(1).into())?;
        let replay = config.replay_endpoint.as_ref();
        Ok(Self {
            events,
            replay: replay.map(|it| listen(zmq::ROUTER, it, REPLAY_MESSAGES)).transpose()?,
            topic: config.topic.clone().into(),
            encoder: Encoder::new(config.form, config.rank),
            sent: 0,
        })
    }

    pub(crate) fn endpoints(&self) -> io::Result<(Endpoint, Option<Endpoint>)> {
        let bound = |socket: &Socket| {
            socket.get_last_endpoint()?.unwrap_or_default().parse().map_err(io::Error::other)
        };
        Ok((bound(&self.events)?, self.replay.as_ref().map(bound).transpose()?))
    }

    pub(crate) fn publish(&mut self, events: Vec<Event>) -> io::Result<()> {
        self.encoder.encode(events).map_or(Ok(()), |payload| self.broadcast(&payload))
    }

    fn broadcast(&mut self, payload: &[u8]) -> io::Result<()> {
        send(&self.events, &[&self.topic, &self.sent.to_be_bytes()], payload)?;
        self.sent += 1;
        Ok(())
    }

    /// Serves new subscribers, and one request for a replay.
    pub(crate) fn answer(&mut self) -> io::Result<()> {
        let mut has_newcomer = false;
        while let Some(frames) = receive(&self.events)? {
            let topic = frames.first().and_then(|frame| frame.strip_prefix(&[SUBSCRIBE]));
            has_newcomer |= topic.is_some_and(|prefix| self.topic.starts_with(prefix));
        }
        if has_newcomer {
            self.broadcast(&self.encoder.snapshot())?;
        }

        let Some(replay) = &self.replay else { return Ok(()) };
        let request = receive(replay)?;
        let Some([peer, _, from]) = request.as_deref() else { return Ok(()) };
        // The snapshot stands for every message up to the last, so none has to be kept.
        if from.as_slice().try_into().is_ok_and(|from| u64::from_be_bytes(from) < self.sent) {
            let last = (self.sent - 1).to_be_bytes();
            send(replay, &[peer, b"", &self.topic, &last], &self.encoder.snapshot())?;
        }
        send(replay, &[peer, b"", b"", &END_OF_REPLAY], b"")
    }
}

fn listen(
    context: &Context,
    kind: SocketType,
    endpoint: &Endpoint,
    messages: i32,
) -> io::Result<Socket> {
    let socket = context.socket(kind)?;
    socket.set_sndhwm(messages)?;
    socket.set_linger(LINGER_MS)?;
    socket.set_maxmsgsize(MOST_BYTES_FROM_PEER)?;
    if kind == zmq::XPUB {
        socket.set_xpub_verbose(true)?;
    }
    match endpoint {
        Endpoint::Ipc(path) => check_vacant(path)?,
        Endpoint::Tcp(address) => socket.set_ipv6(address.is_ipv6())?,
    }
    socket.bind(&endpoint.to_string())?;
    if matches!(endpoint, Endpoint::Tcp(address) if !address.ip().is_loopback()) {
        tracing::warn!("whoever can reach {endpoint} can read the token ids of cached prompts");
    }
    Ok(socket)
}

/// ZMQ deletes whatever has the socket's path. Only a socket that nobody listens on may go.
fn check_vacant(path: &Path) -> io::Result<()> {
    let Ok(metadata) = path.symlink_metadata() else { return Ok(()) };
    #[cfg(unix)]
    if std::os::unix::fs::FileTypeExt::is_socket(&metadata.file_type()) {
        let is_live = std::os::unix::net::UnixStream::connect(path).is_ok();
        return if is_live { Err(io::ErrorKind::AddrInUse.into()) } else { Ok(()) };
    }
    let kind = if metadata.is_dir() { "folder" } else { "file" };
    Err(io::Error::new(io::ErrorKind::AlreadyExists, format!("a {kind} has that name")))
}

/// Neither kind of socket waits: it drops a message for a peer that has no room.
fn send(socket: &Socket, header: &[&[u8]], payload: &[u8]) -> io::Result<()> {
    for &frame in header {
        retry(|| socket.send(frame, DONTWAIT | zmq::SNDMORE))?;
    }
    Ok(retry(|| socket.send(payload, DONTWAIT))?)
}

fn receive(socket: &Socket) -> io::Result<Option<Vec<Vec<u8>>>> {
    match retry(|| socket.recv_multipart(DONTWAIT)) {
        Err(zmq::Error::EAGAIN) => Ok(None),
        frames => Ok(Some(frames?)),
    }
}

/// A signal, such as a profiler's, can interrupt any call.
fn retry<T>(mut call: impl FnMut() -> zmq::Result<T>) -> zmq::Result<T> {
    loop {
        match call() {
            Err(zmq::Error::EINTR) => {}
            result => return result,
        }
    }
}
