//! Applies what a step or a transfer produced, and ends requests.

use std::{mem, time::Duration};

use batchloom_pool_alloc::TokenCount;
use batchloom_prefix_cache::{Key, Token};

use super::{
    Part, Runtime,
    job::{JobId, Phase, Seat},
};
use crate::{Completion, Finish, HiddenStates, RequestId, RuntimeError, StepOutput, TransferEnd};

impl Runtime {
    /// Applies the output of the oldest step in flight. An output that does not match the step is
    /// refused, and the step stays in flight.
    pub fn commit(&mut self, output: &StepOutput, now: Duration) -> Result<(), RuntimeError> {
        self.check_alive()?;
        let flight = self.in_flight.front().ok_or(RuntimeError::NoStep)?;
        let (entries, outputs) = (flight.parts.len(), output.iter().len());
        if entries != outputs {
            return Err(RuntimeError::OutputCount { entries, outputs });
        }
        flight.parts.iter().zip(output.iter()).try_for_each(|(part, tokens)| part.check(tokens))?;
        if !output.findings.is_empty() {
            let reported = self.checker.report(output.findings.clone());
            self.heed(reported)?;
        }
        if self.in_flight.len() == 1 {
            self.slice_hidden()?;
        }

        let flight = self.in_flight.pop_front().ok_or(RuntimeError::NoStep)?;
        self.blocked &= !self.memory.kv.is_deferring();
        self.memory.kv.complete();
        self.commit_rows(flight.rows, output);
        let mut hidden = flight.hidden.unwrap_or_default().into_iter();
        for (part, tokens) in flight.parts.iter().zip(output.iter()) {
            self.apply(part, tokens, hidden.next(), now)?;
        }
        self.spare_parts.push(flight.parts);
        Ok(())
    }

    /// Reports the end of one of the [transfers](crate::Batch::transfers).
    pub fn end_transfer(
        &mut self,
        request: RequestId,
        end: TransferEnd,
        now: Duration,
    ) -> Result<(), RuntimeError> {
        self.check_alive()?;
        let no_transfer = || RuntimeError::NoTransfer(request);
        let id = *self.by_id.get(&request).ok_or_else(no_transfer)?;
        let job = &mut self.jobs[id];
        let seat = job.seat.as_mut().ok_or_else(no_transfer)?;
        let token = match (seat.phase, end) {
            (Phase::Transfer { aborted: true }, _) => return self.finish(id, Finish::Aborted, now),
            (Phase::Transfer { .. }, TransferEnd::Done(token)) => token,
            (Phase::Transfer { .. }, TransferEnd::Failed) => {
                return self.finish(id, Finish::TransferFailed, now);
            }
            _ => return Err(no_transfer()),
        };
        let (start, admission) = (seat.sequence.committed(), seat.admission);
        let (len, most) = (job.text.len() - start, job.outputs_left.min(1));
        let part = Part { job: id, request, admission, start, len, most, is_prefill: true };
        part.check(token.as_slice())?;
        (seat.phase, seat.unseen) = (Phase::Decode, most);
        self.apply(&part, token.as_slice(), None, now)
    }

    /// Ends a request in any state, and says whether there was one. What it has computed stays cached.
    ///
    /// Its completion is ready at once, or if its KV is being sent, when that transfer ends.
    pub fn abort(&mut self, request: RequestId, now: Duration) -> Result<bool, RuntimeError> {
        let Some(&id) = self.by_id.get(&request) else { return Ok(false) };
        match &mut self.jobs[id].seat {
            Some(Seat { phase: Phase::Transfer { aborted }, .. }) => *aborted = true,
            Some(_) => self.finish(id, Finish::Aborted, now)?,
            None => self.end_waiting(id, Finish::Aborted, now),
        }
        Ok(true)
    }

    #[inline(always)]
    fn apply(
        &mut self,
        part: &Part,
        sampled: &[Token],
        hidden: Option<HiddenStates>,
        now: Duration,
    ) -> Result<(), RuntimeError> {
        let Some(job) = self.jobs.seated(part.job, part.admission) else { return Ok(()) };
        let Some(seat) = &mut job.seat else { return Ok(()) };
        let stop = sampled.iter().position(|token| job.stop_tokens.contains(token));
        let tokens = &sampled[..stop.map_or(sampled.len(), |last| last + 1)];
        for &token in tokens {
            job.text.tokens.push(token);
            if job.stream {
                self.tokens.push((job.id, token));
            }
        }
        let count = TokenCount::of(tokens);
        job.outputs_left -= count.0;
        seat.unseen -= u32::from(count.0 > 0);
        self.stats.output_tokens += u64::from(count.0);

        let computed = part.start + if part.is_prefill { part.len } else { count };
        if let Some(wanted) = &mut job.wanted {
            wanted.collect(self.memory.capturer.as_mut(), &seat.sequence, computed);
            wanted.add_hidden(hidden.unwrap_or_default(), part.start..computed, self.hidden_size);
        }
        if part.is_prefill {
            self.memory.commit(&mut seat.sequence, job.text.key(), computed)?;
            self.blocked = false;
            if computed + count < job.text.len() {
                return Ok(());
            }
            self.prefilled(part.job, count.0 > 0, now);
        } else {
            self.memory.kv.advance(&mut seat.sequence, computed)?;
            if part.len.0 > 1 {
                self.memory.kv.truncate(&mut seat.sequence, computed)?;
                // The recurrent state has moved past the stop token, so no turn can continue it.
                seat.resumable &= tokens.len() == sampled.len();
                self.stats.drafts += u64::from(part.len.0 - 1);
                self.stats.accepted_drafts += sampled.len() as u64 - 1;
            }
        }
        match stop {
            Some(_) => self.finish(part.job, Finish::Stop, now),
            None if self.jobs[part.job].outputs_left == 0 => {
                self.finish(part.job, Finish::Length, now)
            }
            None => Ok(()),
        }
    }

    /// The last chunk has landed.
    fn prefilled(&mut self, id: JobId, sampled: bool, now: Duration) {
        self.sharing.retain(|&other| other != id);
        let job = &mut self.jobs[id];
        if sampled {
            job.details.first_token.get_or_insert(now);
        }
        if let Some(pin) = job.details.pin.take() {
            // In a bigram key, the token after the prefix belongs to it.
            let layout = &self.dimensions.layout;
            let len = layout.key_len(layout.page.whole_pages(pin.tokens.min(job.prompt)));
            let key = Key {
                tokens: &job.text.tokens[..len.min(job.text.len()).as_usize()],
                ..job.text.key()
            };
            job.details.pinned =
                Some(self.memory.kv.pin(pin.id.0, key, now.saturating_add(pin.lasts)));
        }
    }

    /// Takes a request off every list of the running.
    pub(super) fn unseat(&mut self, id: JobId) -> Option<Seat> {
        for list in [&mut self.running, &mut self.sharing] {
            if let Some(at) = list.iter().position(|&other| other == id) {
                list.remove(at);
            }
        }
        self.chunked.take_if(|chunked| *chunked == id);
        self.jobs[id].seat.take()
    }

    /// Ends a request that is in the queue.
    pub(super) fn end_waiting(&mut self, id: JobId, finish: Finish, now: Duration) {
        self.queue.remove(&self.jobs[id]);
        self.complete(id, finish, now);
    }

    /// Ends a running request.
    pub(super) fn finish(
        &mut self,
        id: JobId,
        finish: Finish,
        now: Duration,
    ) -> Result<(), RuntimeError> {
        let seat = self.unseat(id);
        let retired = seat.map_or(Ok(()), |seat| self.retire(id, seat, finish));
        self.complete(id, finish, now);
        retired
    }

    fn retire(&mut self, id: JobId, seat: Seat, finish: Finish) -> Result<(), RuntimeError> {
        let (job, mut sequence) = (&self.jobs[id], seat.sequence);
        let Some(turn) = job.details.turn.filter(|_| finish.is_complete() && seat.resumable) else {
            return Ok(self.memory.retire(sequence, job.text.key())?);
        };
        let (committed, reserved) = (sequence.committed(), sequence.reserved());
        self.memory.commit(&mut sequence, job.text.key(), committed)?;
        // A step in flight may be computing the stop token, which the next turn needs anyway.
        self.memory.kv.advance(&mut sequence, reserved)?;
        self.sessions.park(turn.session, sequence);
        Ok(())
    }

    /// Gives the one terminal result of a request that is neither running nor queued any more.
    fn complete(&mut self, id: JobId, finish: Finish, now: Duration) {
        let job = self.jobs.remove(id);
        self.by_id.remove(&job.id);
        self.blocked = false;
        self.stats.finished += u64::from(finish.is_complete());
        let mut wanted = job.wanted.filter(|_| finish.is_complete());
        self.completions.push_back(Completion {
            id: job.id,
            finish,
            output: job.text.tokens.get(job.prompt.as_usize()..).unwrap_or_default().to_vec(),
            prompt_tokens: job.prompt,
            hit_tokens: job.details.hit.unwrap_or_default(),
            retractions: job.details.retractions,
            arrived: job.details.arrived,
            first_token: job.details.first_token,
            ended: now,
            pinned: job.details.pinned,
            rows: wanted.as_mut().and_then(|wanted| wanted.finish(job.text.len())),
            hidden: wanted.as_mut().map(|wanted| mem::take(&mut wanted.hidden)).unwrap_or_default(),
        });
        if let Some(turn) = job.details.turn {
            self.sessions.end_turn(turn, (job.text, finish.is_complete()), &mut self.memory, now);
        }
    }
}

impl Part {
    #[inline]
    fn check(&self, tokens: &[Token]) -> Result<(), RuntimeError> {
        let (got, least, most) = (tokens.len(), self.most.min(1), self.most);
        if (least as usize..=most as usize).contains(&got) {
            return Ok(());
        }
        Err(RuntimeError::TokenCount { request: self.request, got, least, most })
    }
}
