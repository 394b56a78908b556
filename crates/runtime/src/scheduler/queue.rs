//! The waiting requests, and the order in which they are tried.

use std::{cmp::Reverse, collections::BTreeMap};

use batchloom_pool_alloc::TokenCount;
use batchloom_prefix_cache::KvManager;

use super::job::{Job, JobId, Jobs, Ticket};
use crate::{QueueOrder, Settings};

/// A pass looks at this many waiters at a time, so its cost does not grow with the queue.
const SHORTLIST: usize = 128;

#[derive(Debug)]
pub(super) struct Queue {
    order: QueueOrder,
    overtake_limit: u32,
    waiting: BTreeMap<Ticket, JobId>,
    /// Those not yet tried in this pass, in the queue's order, each with its hit under lpm.
    shortlist: Vec<(JobId, TokenCount)>,
    has_skipped: bool,
}

impl Queue {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            order: settings.queue,
            overtake_limit: settings.overtake_limit,
            waiting: BTreeMap::new(),
            shortlist: Vec::new(),
            has_skipped: false,
        }
    }

    pub(super) fn len(&self) -> u32 {
        self.waiting.len() as u32
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = JobId> {
        self.waiting.values().copied()
    }

    pub(super) fn ticket(&self, priority: Option<i32>, arrival: u64) -> Ticket {
        (Reverse(priority.filter(|_| self.order == QueueOrder::Priority)), arrival)
    }

    fn ticket_of(&self, job: &Job) -> Ticket {
        self.ticket(job.details.priority, job.details.arrival)
    }

    pub(super) fn insert(&mut self, id: JobId, job: &Job) {
        self.waiting.insert(self.ticket_of(job), id);
    }

    pub(super) fn remove(&mut self, job: &Job) {
        self.waiting.remove(&self.ticket_of(job));
    }

    /// The last waiter, if it would be behind `ticket`.
    pub(super) fn last_behind(&self, ticket: Ticket) -> Option<JobId> {
        self.waiting.last_key_value().filter(|&(&last, _)| last > ticket).map(|(_, &id)| id)
    }

    pub(super) fn begin_pass(&mut self) {
        self.shortlist.clear();
        self.has_skipped = false;
    }

    /// The next request to try. It stays in the queue.
    pub(super) fn next(&mut self, jobs: &mut Jobs, kv: &KvManager) -> Option<JobId> {
        let is_lpm = self.order == QueueOrder::Lpm;
        if self.shortlist.is_empty() && !self.has_skipped {
            for &id in self.waiting.values().take(SHORTLIST) {
                let mut hit = TokenCount(0);
                if is_lpm {
                    jobs[id].write_prompt();
                    hit = kv.probe(jobs[id].text.key());
                }
                self.shortlist.push((id, hit));
            }
        }
        let mut at = 0;
        if is_lpm {
            let is_due = |id: JobId| jobs[id].details.overtaken >= self.overtake_limit;
            if let Some(due) = self.iter().take(SHORTLIST).find(|&id| is_due(id)) {
                // If it has been skipped, the pass ends: nobody else may go before it.
                at = self.shortlist.iter().position(|&(id, _)| id == due)?;
            } else {
                at = (0..self.shortlist.len()).min_by_key(|&at| Reverse(self.shortlist[at].1))?;
            }
        }
        (at < self.shortlist.len()).then(|| self.shortlist.remove(at).0)
    }

    /// Notes that the request just tried stays behind, while later ones go on.
    pub(super) fn skip(&mut self) {
        self.has_skipped = true;
    }

    /// Takes an admitted request out of the queue.
    pub(super) fn admit(&mut self, id: JobId, jobs: &mut Jobs) {
        let ticket = self.ticket_of(&jobs[id]);
        self.waiting.remove(&ticket);
        if self.order == QueueOrder::Lpm {
            self.waiting.range(..ticket).for_each(|(_, &older)| jobs[older].details.overtaken += 1);
        }
    }
}
