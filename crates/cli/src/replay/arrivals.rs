//! Hands a trace's requests to the runtime as simulated time passes.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use batchloom_pool_alloc::TokenCount;
use batchloom_prefix_cache::Token;
use batchloom_runtime::{LazyPrompt, Prompt, Refusal, Request, RequestId, Runtime, SessionId};

use crate::trace::{Trace, TracePrompt};

impl LazyPrompt for TracePrompt {
    fn token_count(&self) -> TokenCount {
        self.len()
    }

    fn write(&self, into: &mut Vec<Token>) {
        TracePrompt::write(self, into);
    }
}

#[derive(Debug, Default)]
struct Session {
    is_open: bool,
    turns_left: usize,
    /// Turns whose time has come. The first is under way, and the others wait for it.
    due: VecDeque<usize>,
}

#[derive(Debug)]
pub(super) struct Arrivals<'a> {
    trace: &'a Trace,
    wants_rows: bool,
    future: VecDeque<usize>,
    ready: VecDeque<usize>,
    sessions: HashMap<u64, Session>,
}

impl<'a> Arrivals<'a> {
    pub(super) fn new(trace: &'a Trace, wants_rows: bool) -> Self {
        let mut sessions = HashMap::<_, Session>::new();
        for session in trace.requests.iter().filter_map(|request| request.session) {
            sessions.entry(session).or_default().turns_left += 1;
        }
        Self {
            trace,
            wants_rows,
            future: trace.arrival_order().into(),
            ready: VecDeque::new(),
            sessions,
        }
    }

    /// When the next request can be submitted, unless it waits for an earlier turn.
    pub(super) fn next_time(&self) -> Option<Duration> {
        self.ready.front().or(self.future.front()).map(|&index| self.trace.requests[index].arrival)
    }

    /// The index of the next request whose time has come.
    pub(super) fn next(&mut self, now: Duration) -> Option<usize> {
        if let Some(index) = self.ready.pop_front() {
            return Some(index);
        }
        loop {
            let index =
                self.future.pop_front_if(|index| self.trace.requests[*index].arrival <= now)?;
            let Some(session) = self.session(index) else { return Some(index) };
            session.due.push_back(index);
            if session.due.len() == 1 {
                return Some(index);
            }
        }
    }

    fn session(&mut self, index: usize) -> Option<&mut Session> {
        self.sessions.get_mut(&self.trace.requests[index].session?)
    }

    pub(super) fn submit(
        &mut self,
        index: usize,
        runtime: &mut Runtime,
        now: Duration,
    ) -> Result<(), Refusal> {
        let entry = &self.trace.requests[index];
        let session = entry.session.map(SessionId);
        if let (Some(id), Some(state)) = (session, self.session(index))
            && !std::mem::replace(&mut state.is_open, true)
        {
            runtime.open_session(id, now)?;
        }
        let prompt = Prompt::Lazy(Box::new(entry.prompt.clone()));
        let request = Request {
            priority: entry.priority,
            namespace: entry.namespace.clone(),
            session,
            rows_from: self.wants_rows.then_some(TokenCount(0)),
            ..Request::new(RequestId(index as u64), prompt, entry.output_len)
        };
        runtime.submit(request, now)
    }

    /// Lets a session's next turn go, or closes it after its last.
    pub(super) fn ended(&mut self, index: usize, runtime: &mut Runtime) {
        let Some(session) = self.session(index) else { return };
        session.due.pop_front();
        session.turns_left -= 1;
        let (next, is_over) = (session.due.front().copied(), session.turns_left == 0);
        self.ready.extend(next);
        if let Some(id) = self.trace.requests[index].session.filter(|_| is_over) {
            // It is refused only if it has timed out.
            runtime.close_session(SessionId(id)).ok();
        }
    }
}
