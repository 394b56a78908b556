//! Counters of what a runtime has done.

/// Totals since the runtime was built.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Stats {
    /// Requests taken.
    pub submitted: u64,
    /// Requests refused on arrival.
    pub refused: u64,
    /// Requests whose output is whole.
    pub finished: u64,
    /// Steps planned.
    pub steps: u64,
    /// Prompt tokens of the requests admitted so far.
    pub prompt_tokens: u64,
    /// Those of them that needed no computing at first admission.
    pub hit_tokens: u64,
    /// Tokens given to prefills, those repeated after a retraction included.
    pub prefill_tokens: u64,
    /// Tokens generated.
    pub output_tokens: u64,
    /// Requests sent back to the queue, preempted ones included.
    pub retractions: u64,
    /// Retractions in favour of a higher priority.
    pub preemptions: u64,
    /// Times that a request was passed over because another was computing its prefix.
    pub prefix_waits: u64,
    /// Pages computed twice, and replaced by their cached duplicates.
    pub swapped_pages: u64,
    /// Turns that went on from their session's own KV.
    pub sessions_resumed: u64,
    /// Times that an idle session lost its KV because memory was short.
    pub sessions_released: u64,
    /// Admissions that went on from a cached recurrent state.
    pub states_restored: u64,
    /// Draft tokens verified.
    pub drafts: u64,
    /// Draft tokens accepted.
    pub accepted_drafts: u64,
    /// Prefills asked of another machine.
    pub transfers: u64,
    /// Full audits.
    pub audits: u64,
    /// Failed checks.
    pub violations: u64,
}

impl Stats {
    /// Hit tokens over prompt tokens, or 0 before the first admission.
    pub fn hit_rate(&self) -> f64 {
        self.hit_tokens as f64 / self.prompt_tokens.max(1) as f64
    }
}
