//! Takes memory back from sessions, pins and running requests.

use std::{cmp::Reverse, time::Duration};

use batchloom_pool_alloc::{PerPool, PoolId};

use super::{Runtime, job::JobId};
use crate::{Finish, QueueOrder, RuntimeError};

impl Runtime {
    /// Frees something for running requests that cannot go on, while nothing is in flight. Returns
    /// `false` if only the end of a transfer can help.
    pub(super) fn relieve(&mut self, now: Duration) -> Result<bool, RuntimeError> {
        let Some(victim) = self.retractable().max_by_key(|&id| self.jobs[id].rank()) else {
            return Ok(false);
        };
        if self.release_idle_session() {
            return Ok(true);
        }
        if self.retractable().nth(1).is_none() {
            if self.running.len() > 1 {
                return Ok(false);
            }
            if self.end_oldest_pin() {
                return Ok(true);
            }
            // Starting over lets go of the window and the state of its hit. If that gets it no
            // further, it tries without a hit; after that, memory must have leaked.
            let job = &mut self.jobs[victim];
            let len = job.seat.as_ref().map(|seat| seat.sequence.committed()).unwrap_or_default();
            let (furthest, times) = job.details.stuck;
            job.details.stuck =
                if len > furthest { (len, times.min(1)) } else { (furthest, times + 1) };
            if job.details.stuck.1 > 2 {
                return self.finish(victim, Finish::OutOfMemory, now).map(|()| true);
            }
        }
        self.retract(victim)?;
        self.ratio.after_retraction(self.running.iter().map(|&id| &self.jobs[id]));
        self.blocked = true;
        Ok(true)
    }

    fn retractable(&self) -> impl Iterator<Item = JobId> {
        self.running.iter().copied().filter(|&id| !self.jobs[id].is_transferring())
    }

    /// Sends a running request back to its place in the queue. Nothing may be in flight.
    pub(super) fn retract(&mut self, id: JobId) -> Result<(), RuntimeError> {
        let seat = self.unseat(id);
        let job = &mut self.jobs[id];
        if let Some(wanted) = &mut job.wanted {
            wanted.retract(job.text.len());
        }
        job.details.retractions += 1;
        self.stats.retractions += 1;
        self.queue.insert(id, job);
        Ok(seat.map_or(Ok(()), |seat| self.memory.retire(seat.sequence, job.text.key()))?)
    }

    pub(super) fn release_idle_session(&mut self) -> bool {
        let released = self.sessions.release_oldest(&mut self.memory);
        self.stats.sessions_released += u64::from(released);
        released
    }

    /// For a request that cannot run even alone beside the pins.
    pub(super) fn end_oldest_pin(&mut self) -> bool {
        let kv = &mut self.memory.kv;
        kv.next_pin().is_some_and(|(pin, _)| kv.unpin(pin))
    }

    pub(super) fn has_free_seat(&self) -> bool {
        (self.running.len() as u32) < self.dimensions.pools[PoolId::Row]
    }

    pub(super) fn may_preempt(&self) -> bool {
        self.settings.queue == QueueOrder::Priority
    }

    /// The fewest requests of much lower priority whose going would let `id` in, or none.
    pub(super) fn victims_for(&self, id: JobId, mut need: PerPool) -> Vec<JobId> {
        let priority = |id: JobId| self.jobs[id].details.priority.map(i64::from);
        let Some(own) = priority(id).filter(|_| self.may_preempt()) else { return Vec::new() };
        let below = Some(own - i64::from(self.settings.preempt_margin));
        let mut victims: Vec<_> = self.retractable().filter(|&it| priority(it) < below).collect();
        victims.sort_unstable_by_key(|&victim| Reverse(self.jobs[victim].rank()));
        let kv = &self.memory.kv;
        let enough = victims.iter().position(|&victim| {
            let Some(seat) = &self.jobs[victim].seat else { return false };
            let mut freed = seat.sequence.owned();
            freed[PoolId::Full] = kv.reclaimable(&seat.sequence).unwrap_or_default().0;
            freed += self.seated_outlook(victim);
            need = need.saturating_sub(freed);
            kv.can_supply(need).is_ok()
        });
        victims.truncate(enough.map_or(0, |last| last + 1));
        victims
    }
}
