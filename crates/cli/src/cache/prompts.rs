//! A trace's whole prompts in order of arrival, with each session's history put before its turns.

use std::{collections::HashMap, iter, ops::Range};

use anyhow::{Result, ensure};
use batchloom_pool_alloc::TokenCount;
use batchloom_prefix_cache::Token;

use crate::trace::{MAX_PROMPT_TOKENS, Trace, TraceRequest};

/// Stands for every output token of an earlier turn. No trace's tokens have the top bit.
const OUTPUT: Token = 1 << 31;

#[derive(Debug)]
pub(super) struct Prompts<'a>(Vec<Turn<'a>>);

#[derive(Debug)]
struct Turn<'a> {
    request: &'a TraceRequest,
    /// The session's turn before this one.
    earlier: Option<usize>,
    /// The positions of the request's own tokens, after the history.
    own: Range<u32>,
}

impl<'a> Prompts<'a> {
    pub(super) fn new(trace: &'a Trace) -> Result<Self> {
        let mut turns: Vec<Turn<'a>> = Vec::with_capacity(trace.requests.len());
        let mut latest = HashMap::new();
        for index in trace.arrival_order() {
            let request = &trace.requests[index];
            let earlier = request.session.and_then(|session| latest.insert(session, turns.len()));
            let start = earlier
                .map_or(0, |at| turns[at].own.end.saturating_add(turns[at].request.output_len));
            let end = start.saturating_add(request.prompt.len().0);
            ensure!(
                end <= MAX_PROMPT_TOKENS,
                "{}, line {}: field `session`: its history is over the limit of \
                 {MAX_PROMPT_TOKENS} tokens",
                trace.name,
                request.line
            );
            turns.push(Turn { request, earlier, own: start..end });
        }
        Ok(Self(turns))
    }

    pub(super) fn count(&self) -> usize {
        self.0.len()
    }

    pub(super) fn request(&self, index: usize) -> &'a TraceRequest {
        self.0[index].request
    }

    pub(super) fn len(&self, index: usize) -> TokenCount {
        TokenCount(self.0[index].own.end)
    }

    /// Appends the tokens at `positions` of one prompt.
    pub(super) fn write(&self, index: usize, positions: Range<u32>, into: &mut Vec<Token>) {
        let earlier = |turn: &&Turn<'_>| turn.earlier.filter(|_| turn.own.start > positions.start);
        let turns: Vec<_> =
            iter::successors(Some(&self.0[index]), |turn| Some(&self.0[earlier(turn)?])).collect();
        let base = into.len();
        for Turn { request, own, .. } in turns.into_iter().rev() {
            let before = own.start.clamp(positions.start, positions.end) - positions.start;
            into.resize(base + before as usize, OUTPUT);
            let [start, end] =
                [positions.start, positions.end].map(|at| at.clamp(own.start, own.end) - own.start);
            request.prompt.write_part(start..end, into);
        }
    }
}
