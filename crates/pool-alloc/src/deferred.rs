//! Frees that wait for a step in flight.

use std::{collections::VecDeque, fmt};

/// The number of a forward pass. The first is 1.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Step(pub u64);

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Counts steps in flight, and holds back what they may still read or write.
///
/// Steps complete in the order in which they were launched.
#[derive(Debug)]
pub struct Deferred<T> {
    launched: Step,
    completed: Step,
    queue: VecDeque<(Step, T)>,
}

impl<T> Deferred<T> {
    /// No step launched, and nothing waiting.
    pub const fn new() -> Self {
        Self { launched: Step(0), completed: Step(0), queue: VecDeque::new() }
    }

    /// The step that [`launch`](Self::launch) will start.
    #[inline]
    pub fn next_step(&self) -> Step {
        Step(self.launched.0 + 1)
    }

    /// Steps launched and not yet completed.
    #[inline]
    pub fn in_flight(&self) -> usize {
        (self.launched.0 - self.completed.0) as usize
    }

    /// Starts a step.
    pub fn launch(&mut self) -> Step {
        self.launched = self.next_step();
        self.launched
    }

    /// Ends the oldest step in flight, if there is one. Then call [`pop_ready`](Self::pop_ready).
    pub fn complete(&mut self) -> Option<Step> {
        (self.in_flight() > 0).then(|| {
            self.completed.0 += 1;
            self.completed
        })
    }

    /// Whether a step in flight could notice something that steps have used from `first_use` on.
    #[inline]
    pub fn must_wait(&self, first_use: Step) -> bool {
        self.in_flight() > 0 && first_use <= self.launched
    }

    /// Holds `item` until every step launched so far has completed.
    pub fn push(&mut self, item: T) {
        self.queue.push_back((self.launched, item));
    }

    /// The oldest item whose steps have all completed.
    #[inline]
    pub fn pop_ready(&mut self) -> Option<T> {
        let completed = self.completed;
        self.queue.pop_front_if(|(step, _)| *step <= completed).map(|(_, item)| item)
    }

    /// Everything that is waiting, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.queue.iter().map(|(_, item)| item)
    }
}

impl<T> Default for Deferred<T> {
    fn default() -> Self {
        Self::new()
    }
}
