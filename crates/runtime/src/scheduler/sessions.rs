//! Streaming sessions: their history, and the KV that waits for their next turn.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem,
    time::Duration,
};

use batchloom_pool_alloc::{PerPool, TokenCount};
use batchloom_prefix_cache::{Namespace, Sequence};

use super::{Runtime, job::Text, memory::Memory};
use crate::{Refusal, SessionId};

/// A request's place in its session.
#[derive(Debug, Clone, Copy)]
pub(super) struct Turn {
    pub session: SessionId,
    /// The history before the turn, to which an abort goes back.
    pub tokens: TokenCount,
    media: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    IdleSince(Duration),
    InTurn,
    /// Closed in the middle of a turn.
    Closing,
}

#[derive(Debug)]
struct Session {
    /// During a turn, the request has its tokens and media.
    history: Text,
    state: State,
    /// Its key in `Sessions::parked`, unless its KV has been released since.
    parked: u64,
}

#[derive(Debug, Default)]
pub(super) struct Sessions {
    open: HashMap<SessionId, Session>,
    idle: BTreeSet<(Duration, SessionId)>,
    /// KV between turns, the oldest first.
    pub parked: BTreeMap<u64, (SessionId, Sequence)>,
    parkings: u64,
    /// What they own in all, kept as a counter because they do not change between turns.
    pub held: PerPool,
}

impl Sessions {
    /// The history of a session that can take a turn.
    pub(super) fn history_len(&self, id: SessionId) -> Result<TokenCount, Refusal> {
        let session = self.open.get(&id).ok_or(Refusal::NoSession(id))?;
        match session.state {
            State::IdleSince(_) => Ok(session.history.len()),
            State::InTurn => Err(Refusal::SessionBusy(id)),
            State::Closing => Err(Refusal::NoSession(id)),
        }
    }

    /// Hands the history to a turn in `namespace`.
    pub(super) fn begin_turn(
        &mut self,
        id: SessionId,
        namespace: &Namespace,
        memory: &mut Memory,
    ) -> Option<(Turn, Text)> {
        let session = self.open.get_mut(&id)?;
        if let State::IdleSince(since) = mem::replace(&mut session.state, State::InTurn) {
            self.idle.remove(&(since, id));
        }
        let emptied = Text { namespace: namespace.clone(), ..Text::default() };
        let history = mem::replace(&mut session.history, emptied);
        if history.namespace != *namespace {
            self.release(id, memory);
        }
        Some((Turn { session: id, tokens: history.len(), media: history.media.len() }, history))
    }

    /// Takes the history back. A turn that is not `complete` leaves no trace in it.
    pub(super) fn end_turn(
        &mut self,
        turn: Turn,
        (mut history, complete): (Text, bool),
        memory: &mut Memory,
        now: Duration,
    ) {
        let Some(session) = self.open.get_mut(&turn.session) else { return };
        if session.state == State::Closing {
            return self.close(turn.session, memory);
        }
        if !complete {
            history.tokens.truncate(turn.tokens.as_usize());
            history.media.truncate(turn.media);
        }
        (session.history, session.state) = (history, State::IdleSince(now));
        self.idle.insert((now, turn.session));
    }

    pub(super) fn park(&mut self, id: SessionId, sequence: Sequence) {
        self.parkings += 1;
        self.held += sequence.owned();
        self.open.entry(id).and_modify(|session| session.parked = self.parkings);
        self.parked.insert(self.parkings, (id, sequence));
    }

    pub(super) fn unpark(&mut self, id: SessionId) -> Option<Sequence> {
        let (_, sequence) = self.parked.remove(&self.open.get(&id)?.parked)?;
        self.held = self.held.saturating_sub(sequence.owned());
        Some(sequence)
    }

    /// Gives up a session's KV, and says whether it had any. Its whole pages stay cached.
    pub(super) fn release(&mut self, id: SessionId, memory: &mut Memory) -> bool {
        self.unpark(id).map(|sequence| memory.release(sequence)).is_some()
    }

    pub(super) fn release_oldest(&mut self, memory: &mut Memory) -> bool {
        let oldest = self.parked.first_key_value().map(|(_, &(id, _))| id);
        oldest.is_some_and(|id| self.release(id, memory))
    }

    pub(super) fn release_where(
        &mut self,
        is_stale: impl Fn(&Namespace) -> bool,
        memory: &mut Memory,
    ) {
        let ids = self.parked.values().map(|&(id, _)| id);
        for id in Vec::from_iter(ids.filter(|id| is_stale(&self.open[id].history.namespace))) {
            self.release(id, memory);
        }
    }

    fn close(&mut self, id: SessionId, memory: &mut Memory) {
        self.release(id, memory);
        if let Some(Session { state: State::IdleSince(since), .. }) = self.open.remove(&id) {
            self.idle.remove(&(since, id));
        }
    }
}

impl Runtime {
    /// Opens a session. Each of its requests continues the prompts and outputs of those before.
    ///
    /// Its KV is kept between turns until memory runs short. The next turn then takes what it can
    /// from the cache and computes the rest, so an idle session never keeps others waiting.
    pub fn open_session(&mut self, id: SessionId, now: Duration) -> Result<(), Refusal> {
        self.expire(now);
        if self.sessions.open.contains_key(&id) {
            return Err(Refusal::SessionOpen(id));
        }
        let session = Session { history: Text::default(), state: State::IdleSince(now), parked: 0 };
        self.sessions.open.insert(id, session);
        self.sessions.idle.insert((now, id));
        Ok(())
    }

    /// Closes a session, or if it is in a turn, once that has ended.
    pub fn close_session(&mut self, id: SessionId) -> Result<(), Refusal> {
        let session = self.sessions.open.get_mut(&id).ok_or(Refusal::NoSession(id))?;
        match session.state {
            State::IdleSince(_) => self.sessions.close(id, &mut self.memory),
            State::InTurn | State::Closing => session.state = State::Closing,
        }
        self.blocked = false;
        Ok(())
    }

    /// Ends the sessions and the pins whose time is up.
    #[inline]
    pub(super) fn expire(&mut self, now: Duration) {
        if self.memory.kv.next_pin().is_some_and(|(_, until)| until <= now) {
            self.memory.kv.expire_pins(now);
            self.blocked = false;
        }
        let Some(timeout) = self.settings.session_timeout_s.map(Duration::from_secs_f64) else {
            return;
        };
        while let Some(&(since, id)) = self.sessions.idle.first()
            && now.saturating_sub(since) > timeout
        {
            self.sessions.close(id, &mut self.memory);
            self.blocked = false;
        }
    }
}
