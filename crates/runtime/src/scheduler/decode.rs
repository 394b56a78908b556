//! The decode manager: gives each running request its next position.

use std::time::Duration;

use batchloom_pool_alloc::{PageCount, PerPool, PoolId, TokenCount};
use batchloom_prefix_cache::SequenceError;

use super::{Part, Runtime};
use crate::{Batch, Entry, RuntimeError, Work};

impl Runtime {
    /// Adds decodes to `batch`: all that are due, or if memory is on its way back, none.
    pub(super) fn plan_decodes(
        &mut self,
        batch: &mut Batch,
        now: Duration,
    ) -> Result<(), RuntimeError> {
        let is_roomy = self.has_room_for_whole_steps();
        while !is_roomy && !self.decodes_fit() {
            if !self.in_flight.is_empty() || !batch.is_empty() || !self.relieve(now)? {
                return Ok(());
            }
        }
        let (prefills, step) = (batch.entries.len(), self.dimensions.decode_tokens);
        // The requests that this step prefills are the latest to have been admitted.
        for &id in &self.running[..self.running.len() - prefills] {
            if batch.entries.len() >= self.dimensions.max_running as usize {
                break;
            }
            let job = &mut self.jobs[id];
            let outputs_left = job.decodes_left();
            let Some(seat) = job.seat.as_mut().filter(|_| outputs_left > 0) else { continue };
            // A graph needs entries of one length, so drafts go past the output's end if they can.
            let start = seat.sequence.reserved();
            let most =
                if is_roomy { (self.dimensions.context_len - start).0 } else { outputs_left };
            let len = TokenCount(step.min(most));
            let first_order = batch.orders.len();
            match self.memory.reserve(&mut seat.sequence, start + len, false, &mut batch.orders) {
                // In a unified pool, a state saved for an earlier entry can take the last slabs.
                Err(SequenceError::Exhausted(_)) => continue,
                reserved => reserved?,
            }
            let (work, token) = match job.text.tokens.get(start.as_usize()) {
                Some(&token) => (Work::Decode, token),
                None => (Work::DecodePending, 0),
            };
            batch.tokens.push(token);
            let entry = Entry {
                request: job.id,
                row: seat.sequence.row().unwrap_or_default(),
                state: seat.sequence.state(),
                work,
                start,
                len,
                next: None,
                outputs_left,
                admitted: false,
                window_from: PageCount(0),
                input: batch.tokens.len() - 1..batch.tokens.len(),
                orders: first_order..batch.orders.len(),
            };
            seat.unseen += 1;
            self.planned.push(Part::new(id, seat, &entry));
            batch.push(entry);
        }
        if batch.entries.len() > prefills {
            self.ratio.decay();
        }
        Ok(())
    }

    /// Whether even the worst case fits, so that there is no need to look at each request.
    fn has_room_for_whole_steps(&self) -> bool {
        let layout = &self.dimensions.layout;
        let most = layout
            .page
            .pages_for(TokenCount(self.dimensions.decode_tokens))
            .0
            .saturating_mul(self.running.len() as u32);
        let mut worst = PerPool::only(PoolId::Full, most);
        worst[PoolId::Window] = layout.window.map_or(0, |_| most);
        self.memory.kv.can_supply(worst).is_ok()
    }

    fn decodes_fit(&self) -> bool {
        let (kv, step) = (&self.memory.kv, self.dimensions.decode_tokens);
        let mut need = PerPool::default();
        let due =
            self.running.iter().map(|&id| &self.jobs[id]).filter(|job| job.decodes_left() > 0);
        for job in due.take(self.dimensions.max_running as usize) {
            let Some(seat) = &job.seat else { continue };
            let len = seat.sequence.reserved() + TokenCount(step.min(job.decodes_left()));
            need += kv.demand(&seat.sequence, len);
        }
        kv.can_supply(need).is_ok()
    }
}
