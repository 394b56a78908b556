//! A request between its arrival and its completion.

use std::{
    cmp::Reverse,
    ops::{Index, IndexMut},
    time::Duration,
};

use batchloom_pool_alloc::TokenCount;
use batchloom_prefix_cache::{Key, MediaSpan, Namespace, PinError, Sequence, Token};

use super::{capture::Wanted, sessions::Turn};
use crate::{LazyPrompt, Pin, RequestId};

/// A place in the queue, or in the order of retraction. The lowest is served first.
pub(super) type Ticket = (Reverse<Option<i32>>, u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// Some of its known tokens have not been given to a step.
    Prefill,
    /// Its KV is on its way. The sender may still write, so even an abort must wait for the end.
    Transfer {
        aborted: bool,
    },
    Decode,
}

/// What a request has while it is admitted.
#[derive(Debug)]
pub(super) struct Seat {
    pub sequence: Sequence,
    pub phase: Phase,
    /// Numbers the admissions, so that a result from before a retraction or an abort is ignored.
    pub admission: u64,
    /// Tokens that steps in flight will sample.
    pub unseen: u32,
    /// Whether a session's next turn may go on from this KV.
    pub resumable: bool,
}

/// A sequence's tokens, and all else that its KV depends on.
#[derive(Debug, Default)]
pub(super) struct Text {
    pub tokens: Vec<Token>,
    pub namespace: Namespace,
    pub media: Vec<MediaSpan>,
}

impl Text {
    #[inline]
    pub(super) fn key(&self) -> Key<'_> {
        Key { tokens: &self.tokens, namespace: &self.namespace, media: &self.media }
    }

    #[inline]
    pub(super) fn len(&self) -> TokenCount {
        TokenCount::of(&self.tokens)
    }
}

/// What only a request's arrival, admission and end look at.
#[derive(Debug, Default)]
pub(super) struct Details {
    pub lazy: Option<Box<dyn LazyPrompt>>,
    pub priority: Option<i32>,
    pub arrival: u64,
    pub arrived: Duration,
    pub first_token: Option<Duration>,
    pub hit: Option<TokenCount>,
    pub turn: Option<Turn>,
    pub inserts: bool,
    pub pin: Option<Pin>,
    pub pinned: Option<Result<TokenCount, PinError>>,
    pub retractions: u32,
    pub overtaken: u32,
    /// The furthest length at which it could not go on alone, and how often it has got no further.
    pub stuck: (TokenCount, u8),
}

#[derive(Debug)]
pub(super) struct Job {
    pub id: RequestId,
    /// Any session history, the prompt once it is written, and the output.
    pub text: Text,
    pub prompt: TokenCount,
    pub outputs_left: u32,
    pub stop_tokens: Vec<Token>,
    pub stream: bool,
    pub seat: Option<Seat>,
    pub wanted: Option<Box<Wanted>>,
    pub details: Box<Details>,
}

impl Job {
    /// Its priority, then its age. The highest is retracted first.
    pub(super) fn rank(&self) -> Ticket {
        (Reverse(self.details.priority), self.details.arrival)
    }

    /// Makes the tokens whole, with room for the output so that decoding does not allocate.
    pub(super) fn write_prompt(&mut self) {
        let tokens = &mut self.text.tokens;
        let unwritten = self.prompt.as_usize().saturating_sub(tokens.len());
        tokens.reserve_exact(unwritten + self.outputs_left as usize);
        if let Some(lazy) = self.details.lazy.take() {
            lazy.write(tokens);
            assert_eq!(tokens.len(), self.prompt.as_usize(), "{lazy:?} miscounts its tokens");
        }
    }

    /// The tokens that a decode step planned now could still generate.
    #[inline]
    pub(super) fn decodes_left(&self) -> u32 {
        match &self.seat {
            Some(seat) if seat.phase == Phase::Decode => self.outputs_left - seat.unseen,
            _ => 0,
        }
    }

    pub(super) fn is_transferring(&self) -> bool {
        self.seat.as_ref().is_some_and(|seat| matches!(seat.phase, Phase::Transfer { .. }))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct JobId(u32);

/// The jobs, addressed without hashing.
#[derive(Debug, Default)]
pub(super) struct Jobs {
    slots: Vec<Option<Job>>,
    vacant: Vec<JobId>,
}

impl Jobs {
    pub(super) fn insert(&mut self, job: Job) -> JobId {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            JobId(self.slots.len() as u32 - 1)
        });
        self.slots[id.0 as usize] = Some(job);
        id
    }

    pub(super) fn remove(&mut self, id: JobId) -> Job {
        self.vacant.push(id);
        self.slots[id.0 as usize].take().expect(LIVE)
    }

    /// The job, if it still has the seat of this admission.
    #[inline]
    pub(super) fn seated(&mut self, id: JobId, admission: u64) -> Option<&mut Job> {
        let job = self.slots[id.0 as usize].as_mut()?;
        (job.seat.as_ref()?.admission == admission).then_some(job)
    }

    #[cfg(feature = "faults")]
    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Job> {
        self.slots.iter_mut().flatten()
    }
}

const LIVE: &str = "a job leaves every list when it ends";

impl Index<JobId> for Jobs {
    type Output = Job;

    #[inline]
    fn index(&self, id: JobId) -> &Job {
        self.slots[id.0 as usize].as_ref().expect(LIVE)
    }
}

impl IndexMut<JobId> for Jobs {
    #[inline]
    fn index_mut(&mut self, id: JobId) -> &mut Job {
        self.slots[id.0 as usize].as_mut().expect(LIVE)
    }
}
