//! The prefill manager: admits waiting requests, and cuts prompts into chunks.

use std::{ops::AddAssign, time::Duration};

use batchloom_capturer::OpenError;
use batchloom_pool_alloc::{PageCount, PerPool, TokenCount};
use batchloom_prefix_cache::{Sequence, SequenceError};

use super::{
    Part, Runtime,
    job::{Job, JobId, Phase, Seat},
};
use crate::{Batch, Entry, Finish, RuntimeError, Work};

/// What came of trying to admit a request.
enum Attempt {
    /// It is admitted, or has ended.
    Left,
    /// Memory was freed for it.
    Again,
    /// It waits for this other request in the queue.
    After(JobId),
    /// It waits for something that need not hold up later requests.
    Skip,
    /// The step has no tokens to spare.
    StepFull,
    /// It waits for memory, and everyone behind it waits too.
    NoRoom,
    /// It will preempt others once nothing is in flight.
    Drain,
}

/// A sequence for a request to start from.
struct Start {
    sequence: Sequence,
    /// Whether it is the one that the request's session has kept.
    resumed: bool,
}

impl Runtime {
    /// Adds prefills to `batch`. Returns `false` if the steps in flight must drain first.
    pub(super) fn plan_prefills(
        &mut self,
        batch: &mut Batch,
        now: Duration,
    ) -> Result<bool, RuntimeError> {
        if let Some(id) = self.chunked {
            self.add_chunk(id, batch, false)?;
        }
        if self.chunked.is_some()
            || self.queue.len() == 0
            || (self.blocked && !self.running.is_empty())
        {
            return Ok(true);
        }
        self.queue.begin_pass();
        let mut outlook = None;
        while self.chunked.is_none() && (self.has_free_seat() || self.may_preempt()) {
            let Some(mut id) = self.queue.next(&mut self.jobs, &self.memory.kv) else { break };
            loop {
                match self.try_admit(id, batch, &mut outlook, now)? {
                    Attempt::Left => break,
                    Attempt::Again => outlook = None,
                    Attempt::After(other) => {
                        id = other;
                        self.queue.begin_pass();
                    }
                    Attempt::Skip => break self.queue.skip(),
                    Attempt::StepFull => return Ok(true),
                    Attempt::Drain => return Ok(!batch.is_empty()),
                    Attempt::NoRoom => {
                        self.blocked = true;
                        return Ok(true);
                    }
                }
            }
        }
        self.blocked = self.chunked.is_none();
        Ok(true)
    }

    /// `outlook` is that of the running requests, once it has been worked out.
    fn try_admit(
        &mut self,
        id: JobId,
        batch: &mut Batch,
        outlook: &mut Option<PerPool>,
        now: Duration,
    ) -> Result<Attempt, RuntimeError> {
        self.jobs[id].write_prompt();
        let start = self.start(id)?;
        let (job, sequence) = (&self.jobs[id], &start.sequence);
        if self.prefix_is_coming(job, sequence) {
            self.put_back(id, start);
            self.stats.prefix_waits += 1;
            return Ok(Attempt::Skip);
        }
        if self.chunk_end(job, sequence, batch).is_none() {
            self.put_back(id, start);
            return Ok(Attempt::StepFull);
        }
        let before = *outlook.get_or_insert_with(|| self.running_outlook());
        let mut need = before;
        // Alone, a request is safe without memory kept back: its arrival showed that it can finish.
        need += match self.running.is_empty() {
            true => self.least_to_start(job, sequence),
            false => self.outlook(job, sequence),
        };
        if !self.has_free_seat() || self.memory.kv.can_supply(need).is_err() {
            return self.make_way(id, start, need, batch, now);
        }
        if let Err(error) = self.jobs[id].open_rows(self.memory.capturer.as_mut()) {
            self.put_back(id, start);
            if matches!(error, OpenError::Wait { .. }) && !self.running.is_empty() {
                return Ok(Attempt::NoRoom);
            }
            // With nothing running, the host memory is with retracted requests further back.
            let holder = self.queue.iter().find(|&other| self.jobs[other].has_rows());
            return Ok(holder.map_or_else(|| self.give_up(id, now), Attempt::After));
        }
        if !self.seat(id, start, batch)? {
            let is_hopeless = self.running.is_empty() && self.in_flight.is_empty();
            return Ok(if is_hopeless { self.give_up(id, now) } else { Attempt::NoRoom });
        }
        outlook.insert(before).add_assign(self.seated_outlook(id));
        Ok(Attempt::Left)
    }

    /// The session's KV if it can be continued, and otherwise the longest usable hit.
    fn start(&mut self, id: JobId) -> Result<Start, SequenceError> {
        let (job, memory) = (&self.jobs[id], &mut self.memory);
        if let Some(turn) = job.details.turn
            && let Some(mut sequence) = self.sessions.unpark(turn.session)
        {
            let keyed = turn.tokens.saturating_sub(self.dimensions.layout.key_len(PageCount(0)));
            let usable = job.usable_hit(memory.capturer.as_ref(), &sequence);
            let keep = usable.min(keyed).min(job.text.len() - TokenCount(1));
            if memory.kv.truncate(&mut sequence, keep).is_ok() {
                memory.kv.resume(&mut sequence, job.id.0, job.text.len())?;
                return Ok(Start { sequence, resumed: true });
            }
            memory.release(sequence);
        }
        let mut limit = self.match_limit(job);
        loop {
            let sequence = self.memory.kv.match_within(job.id.0, job.text.key(), limit);
            limit = job.usable_hit(self.memory.capturer.as_ref(), &sequence);
            if limit == sequence.committed() {
                return Ok(Start { sequence, resumed: false });
            }
            self.memory.release(sequence);
        }
    }

    /// A hit locks a window and a state besides the request's own, which a tiny pool cannot spare.
    fn match_limit(&self, job: &Job) -> TokenCount {
        if job.details.stuck.1 > 0 { TokenCount(0) } else { job.hit_limit() }
    }

    fn put_back(&mut self, id: JobId, start: Start) {
        match self.jobs[id].details.turn.filter(|_| start.resumed) {
            Some(turn) => self.sessions.park(turn.session, start.sequence),
            None => self.memory.release(start.sequence),
        }
    }

    /// Whether another request is computing the next pages that `job` could hit.
    fn prefix_is_coming(&self, job: &Job, sequence: &Sequence) -> bool {
        let layout = &self.dimensions.layout;
        let stride = layout.states.map_or(1, |states| states.prefill_pages.get());
        let pages =
            PageCount((layout.page.whole_pages(sequence.committed()).0 / stride + 1) * stride);
        let end = layout.page.tokens_in(pages);
        let computes_it = |&other: &JobId| {
            let other = &self.jobs[other];
            other.seat.as_ref().is_some_and(|seat| seat.sequence.committed() < end)
                && job.text.key().agrees_with(&other.text.key(), layout.key_len(pages))
        };
        sequence.row().is_none()
            && pages <= layout.hit_limit(job.text.len())
            && end <= self.match_limit(job)
            && self.sharing.iter().any(computes_it)
    }

    /// Frees memory for a request that does not fit, if anything may be taken for it.
    fn make_way(
        &mut self,
        id: JobId,
        start: Start,
        need: PerPool,
        batch: &Batch,
        now: Duration,
    ) -> Result<Attempt, RuntimeError> {
        let is_short = self.memory.kv.can_supply(need).is_err();
        if is_short && !self.memory.kv.is_deferring() && self.release_idle_session() {
            self.put_back(id, start);
            return Ok(Attempt::Again);
        }
        let victims = self.victims_for(id, need);
        let (had_hit, resumed) = (start.sequence.committed().0 > 0, start.resumed);
        self.put_back(id, start);
        let is_quiet = self.in_flight.is_empty() && batch.is_empty();
        if !victims.is_empty() {
            if !is_quiet {
                return Ok(Attempt::Drain);
            }
            for victim in victims {
                self.stats.preemptions += 1;
                self.retract(victim)?;
            }
        } else if !is_quiet || !self.running.is_empty() {
            return Ok(Attempt::NoRoom);
        } else if !((resumed && self.release_idle_session()) || self.end_oldest_pin()) {
            if !had_hit {
                return Ok(self.give_up(id, now));
            }
            self.jobs[id].details.stuck.1 = 1;
        }
        Ok(Attempt::Again)
    }

    fn give_up(&mut self, id: JobId, now: Duration) -> Attempt {
        self.end_waiting(id, Finish::OutOfMemory, now);
        Attempt::Left
    }

    /// Admits a request with its first chunk. Returns `false` if the pools refuse after all.
    fn seat(&mut self, id: JobId, start: Start, batch: &mut Batch) -> Result<bool, RuntimeError> {
        let Start { mut sequence, resumed } = start;
        let (job, hit) = (&mut self.jobs[id], sequence.committed());
        sequence.set_priority(job.details.priority);
        sequence.set_inserts(job.details.inserts);
        self.admissions += 1;
        let (phase, admission) = (Phase::Prefill, self.admissions);
        job.seat = Some(Seat { sequence, phase, admission, unseen: 0, resumable: true });
        let added = self.add_chunk(id, batch, true)?;
        let job = &mut self.jobs[id];
        let Some(seat) = job.seat.as_mut().filter(|_| added) else {
            if let Some(Seat { sequence, .. }) = job.seat.take() {
                self.put_back(id, Start { sequence, resumed });
            }
            return Ok(false);
        };
        self.memory
            .kv
            .expect_len(&mut seat.sequence, job.text.len() + TokenCount(job.outputs_left));
        if let Some(wanted) = &mut job.wanted {
            wanted.collect(self.memory.capturer.as_mut(), &seat.sequence, hit);
        }
        if job.details.hit.is_none() {
            job.details.hit = Some(hit);
            self.stats.prompt_tokens += u64::from(job.prompt.0);
            self.stats.hit_tokens += u64::from(hit.0);
        }
        self.stats.states_restored +=
            u64::from(!resumed && hit.0 > 0 && seat.sequence.state().is_some());
        self.stats.sessions_resumed += u64::from(resumed);
        if job.details.inserts && self.memory.kv.cache().shares() {
            self.sharing.push(id);
        }
        self.queue.admit(id, &mut self.jobs);
        self.running.push(id);
        Ok(true)
    }

    pub(super) fn keeps_prompts_whole(&self) -> bool {
        self.settings.chunk == 0 && !self.settings.remote_prefill
    }

    /// The least that the request's next chunk must reach.
    pub(super) fn least_end(&self, job: &Job, sequence: &Sequence) -> TokenCount {
        let next = (sequence.reserved() + TokenCount(1)).min(job.text.len());
        if self.keeps_prompts_whole() { next.max(job.prompt) } else { next }
    }

    /// Where the request's next chunk ends, as far as the step's tokens decide.
    fn chunk_end(&self, job: &Job, sequence: &Sequence, batch: &Batch) -> Option<TokenCount> {
        let (start, known) = (sequence.reserved(), job.text.len());
        let budget = match self.settings.chunk {
            0 => self.settings.prefill_tokens,
            chunk => chunk,
        };
        let most = TokenCount(start.0.saturating_add(budget.saturating_sub(batch.token_count)));
        let is_first = batch.entries.is_empty();
        if known <= most || self.settings.remote_prefill {
            Some(known)
        } else if self.keeps_prompts_whole() {
            is_first.then_some(known)
        } else {
            // Only a chunk smaller than a page ends inside one.
            let boundary = self.dimensions.layout.page.round_down(most);
            if boundary > start { Some(boundary) } else { is_first.then_some(most) }
        }
    }

    /// Shortens a chunk, by halves, until the pools can supply it.
    fn fitting_end(&self, job: &Job, sequence: &Sequence, mut end: TokenCount) -> TokenCount {
        let (kv, page) = (&self.memory.kv, self.dimensions.layout.page);
        let least = page.pages_for(self.least_end(job, sequence));
        while page.pages_for(end) > least && kv.can_supply(kv.demand(sequence, end)).is_err() {
            end = page.tokens_in(PageCount(least.0.midpoint(page.pages_for(end).0)));
        }
        end
    }

    /// Adds a seated request's next chunk, or its transfer, and says whether there was room.
    fn add_chunk(
        &mut self,
        id: JobId,
        batch: &mut Batch,
        admitted: bool,
    ) -> Result<bool, RuntimeError> {
        let (job, remote) = (&self.jobs[id], self.settings.remote_prefill);
        let Some(Seat { sequence, .. }) = &job.seat else { return Ok(false) };
        let Some(mut end) = self.chunk_end(job, sequence, batch) else { return Ok(false) };
        if !remote {
            end = self.fitting_end(job, sequence, end);
        }
        let Job { id: request, text, seat: Some(seat), outputs_left, .. } = &mut self.jobs[id]
        else {
            return Ok(false);
        };
        let (start, first_order) = (seat.sequence.reserved(), batch.orders.len());
        match self.memory.reserve(&mut seat.sequence, end, remote, &mut batch.orders) {
            Err(SequenceError::Exhausted(_)) => return Ok(false),
            reserved => reserved?,
        }
        let context = if admitted { 0 } else { start.as_usize() };
        batch.tokens.extend_from_slice(&text.tokens[context..end.as_usize()]);
        let entry = Entry {
            request: *request,
            row: seat.sequence.row().unwrap_or_default(),
            state: seat.sequence.state(),
            work: Work::Prefill,
            start,
            len: end - start,
            next: text.tokens.get(end.as_usize()).copied(),
            outputs_left: *outputs_left,
            admitted,
            window_from: if remote { seat.sequence.window_view().first } else { PageCount(0) },
            input: batch.tokens.len() - (end - start).as_usize()..batch.tokens.len(),
            orders: first_order..batch.orders.len(),
        };
        if remote {
            seat.phase = Phase::Transfer { aborted: false };
            batch.transfers.push(entry);
            self.stats.transfers += 1;
            return Ok(true);
        }
        self.chunked = entry.next.map(|_| id);
        if entry.next.is_none() {
            (seat.phase, seat.unseen) = (Phase::Decode, entry.samples().into());
        }
        self.stats.prefill_tokens += u64::from(entry.len.0);
        self.planned.push(Part::new(id, seat, &entry));
        batch.push(entry);
        Ok(true)
    }
}
