//! Takes a request into the queue, or refuses it.

use std::time::Duration;

use batchloom_pool_alloc::{PoolId, TokenCount};

use super::{
    Runtime,
    capture::Wanted,
    job::{Details, Job, Text},
};
use crate::{Finish, Prompt, Refusal, Request};

impl Runtime {
    /// Queues a request. Exactly one [`Completion`](crate::Completion) follows, unless it is refused.
    pub fn submit(&mut self, request: Request, now: Duration) -> Result<(), Refusal> {
        self.expire(now);
        let checked = self.check_request(&request);
        self.stats.refused += u64::from(checked.is_err());
        let (prompt, outputs_left) = checked?;
        if self.settings.max_waiting.is_some_and(|most| self.queue.len() >= most) {
            let ticket = self.queue.ticket(request.priority, self.stats.submitted);
            let Some(last) = self.queue.last_behind(ticket) else {
                self.stats.refused += 1;
                return Err(Refusal::QueueFull(self.queue.len()));
            };
            self.end_waiting(last, Finish::Displaced, now);
        }

        let Request { id, namespace, media, priority, pin, session, .. } = request;
        let begun =
            session.and_then(|id| self.sessions.begin_turn(id, &namespace, &mut self.memory));
        let (turn, history) = begun.unzip();
        let mut text = Text { namespace, ..history.unwrap_or_default() };
        let offset = text.len();
        text.media.extend(media.into_iter().map(|mut span| {
            span.start.0 = span.start.0.saturating_add(offset.0);
            span
        }));
        let mut lazy = None;
        match request.prompt {
            Prompt::Tokens(tokens) if text.tokens.is_empty() => text.tokens = tokens,
            Prompt::Tokens(tokens) => text.tokens.extend(tokens),
            Prompt::Lazy(prompt) => lazy = Some(prompt),
        }
        let (arrival, arrived, inserts) = (self.stats.submitted, now, request.insert);
        let details =
            Details { lazy, priority, arrival, arrived, turn, inserts, pin, ..<_>::default() };
        let job = self.jobs.insert(Job {
            id,
            text,
            prompt,
            outputs_left,
            stop_tokens: request.stop_tokens,
            stream: request.stream,
            seat: None,
            wanted: Wanted::new(request.rows_from, request.hidden_from),
            details: Box::new(details),
        });
        if self.by_id.is_empty() {
            self.ratio.reset();
        }
        self.by_id.insert(id, job);
        self.queue.insert(job, &self.jobs[job]);
        self.stats.submitted += 1;
        self.blocked = false;
        Ok(())
    }

    /// The request's whole prompt length, and how many tokens it may generate.
    fn check_request(&self, request: &Request) -> Result<(TokenCount, u32), Refusal> {
        if self.by_id.contains_key(&request.id) {
            return Err(Refusal::DuplicateId(request.id));
        }
        let history = request.session.map(|id| self.sessions.history_len(id)).transpose()?;
        let new_tokens = match &request.prompt {
            Prompt::Tokens(tokens) => TokenCount::of(tokens),
            Prompt::Lazy(prompt) => prompt.token_count(),
        };
        let prompt = TokenCount(new_tokens.0.saturating_add(history.unwrap_or_default().0));
        if prompt.0 == 0 {
            return Err(Refusal::EmptyPrompt);
        }
        let mut outputs = request.max_new_tokens;
        if self.settings.clamp_output && self.check_fit(prompt, outputs).is_err() {
            let mut too_many = outputs;
            outputs = outputs.min(1);
            while too_many - outputs > 1 {
                let middle = outputs.midpoint(too_many);
                if self.check_fit(prompt, middle).is_ok() {
                    outputs = middle;
                } else {
                    too_many = middle;
                }
            }
        }
        self.check_fit(prompt, outputs)?;

        if let Some(from) = request.rows_from {
            let capturer =
                self.memory.capturer.as_ref().ok_or(Refusal::CaptureOff("top-k rows"))?;
            capturer.check_request(from.as_usize(), prompt.as_usize(), outputs as usize)?;
        }
        match request.hidden_from {
            Some(_) if self.hidden.is_none() => Err(Refusal::CaptureOff("hidden states")),
            Some(from) if from > prompt => Err(Refusal::HiddenBeyondPrompt(from)),
            _ => Ok((prompt, outputs)),
        }
    }

    /// Whether the request could run to its end with the pools to itself.
    fn check_fit(&self, prompt: TokenCount, outputs: u32) -> Result<(), Refusal> {
        let dimensions = &self.dimensions;
        // The last token of the output is never computed, so it takes no position.
        let positions = u64::from(prompt.0) + u64::from(outputs.saturating_sub(1));
        let len = TokenCount(positions.try_into().unwrap_or(u32::MAX));
        let need = dimensions.least_need(len, self.keeps_prompts_whole().then_some(prompt));
        if let Some(pool) = PoolId::ALL.into_iter().find(|&it| need[it] > dimensions.pools[it]) {
            let (needed, capacity) = (need[pool], dimensions.pools[pool]);
            return Err(Refusal::TooLarge { pool, needed, capacity });
        }
        let needed = need.weighted(dimensions.slab_weights);
        if needed > dimensions.slabs.into() {
            return Err(Refusal::TooManySlabs { needed, capacity: dimensions.slabs });
        }
        if len > dimensions.context_len {
            return Err(Refusal::BeyondContext { positions, context_len: dimensions.context_len });
        }
        Ok(())
    }
}
