//! Collects top-k rows and hidden states for the requests that ask for them.

use std::ops::Range;

use batchloom_capturer::{
    Capturer, OpenError, ReadError, RequestRows, Rows, StepId,
    hidden::{HiddenError, Span},
};
use batchloom_pool_alloc::{PageId, TokenCount};
use batchloom_prefix_cache::Sequence;

use super::{Runtime, job::Job};
use crate::{HiddenStates, StepOutput};

/// What a request has asked for, and has got so far.
#[derive(Debug, Default)]
pub(super) struct Wanted {
    rows_from: Option<TokenCount>,
    rows: Option<Result<RequestRows, ReadError>>,
    /// The request's row in one piece. Only the part not yet collected is current.
    pages: Vec<PageId>,
    /// The first position whose hidden states are wanted and not yet had.
    hidden_next: Option<TokenCount>,
    pub hidden: HiddenStates,
}

impl Wanted {
    pub(super) fn new(
        rows_from: Option<TokenCount>,
        hidden_next: Option<TokenCount>,
    ) -> Option<Box<Self>> {
        rows_from.or(hidden_next)?;
        Some(Box::new(Self { rows_from, hidden_next, ..Self::default() }))
    }

    /// Copies in the rows of the first `len` positions. It must precede any swap or free of them.
    pub(super) fn collect(
        &mut self,
        capturer: Option<&mut Capturer>,
        sequence: &Sequence,
        len: TokenCount,
    ) {
        let (Some(capturer), Some(Ok(rows))) = (capturer, &mut self.rows) else { return };
        self.pages.extend(sequence.view().pages().skip(self.pages.len()));
        match capturer.collect(rows, &self.pages, len.as_usize()) {
            Ok(()) => self.pages.truncate((len.0 / capturer.config().page_tokens) as usize),
            Err(error) => self.rows = Some(Err(error)),
        }
    }

    /// Keeps what is new of a step's `states`, of which those at `valid` were accepted.
    pub(super) fn add_hidden(
        &mut self,
        states: HiddenStates,
        valid: Range<TokenCount>,
        width: usize,
    ) {
        let Some(next) = self.hidden_next.filter(|&next| next < valid.end) else { return };
        let offset = |position: TokenCount| (position - valid.start).as_usize() * width;
        for (at, (tap, values)) in states.into_iter().enumerate() {
            if self.hidden.len() <= at {
                self.hidden.push((tap, Vec::new()));
            }
            self.hidden[at].1.extend_from_slice(&values[offset(next)..offset(valid.end)]);
        }
        self.hidden_next = Some(valid.end);
    }

    /// The request has lost its pages, and has `len` tokens.
    pub(super) fn retract(&mut self, len: TokenCount) {
        self.pages.clear();
        if let Some(Ok(rows)) = &mut self.rows {
            rows.retract(len.as_usize());
        }
    }

    pub(super) fn finish(&mut self, len: TokenCount) -> Option<Result<Rows, ReadError>> {
        self.rows.take().map(|rows| rows?.finish(len.as_usize()))
    }
}

impl Job {
    /// Reserves host memory for the request's rows, if it wants any and has none yet.
    pub(super) fn open_rows(&mut self, capturer: Option<&mut Capturer>) -> Result<(), OpenError> {
        let (Some(wanted), Some(capturer)) = (&mut self.wanted, capturer) else { return Ok(()) };
        if let (Some(from), None) = (wanted.rows_from, &wanted.rows) {
            let (prompt, outputs) = (self.prompt.as_usize(), self.outputs_left as usize);
            wanted.rows = Some(Ok(capturer.open(from.as_usize(), prompt, outputs)?));
        }
        Ok(())
    }

    pub(super) fn has_rows(&self) -> bool {
        self.wanted.as_ref().is_some_and(|wanted| wanted.rows.is_some())
    }

    /// How much of the hit in `sequence` can be used without skipping anything that is wanted.
    pub(super) fn usable_hit(
        &self,
        capturer: Option<&Capturer>,
        sequence: &Sequence,
    ) -> TokenCount {
        let hit = sequence.committed().min(self.hit_limit());
        let from = self.wanted.as_ref().and_then(|wanted| wanted.rows_from);
        let (Some(mut from), Some(capturer)) = (from, capturer) else { return hit };
        if self.text.len() > self.prompt {
            from = from.max(self.text.len() - TokenCount(1));
        }
        let pages: Vec<_> = sequence.view().pages().collect();
        let missing = capturer.first_missing(&pages, from.min(hit).as_usize()..hit.as_usize());
        missing.map_or(from.min(hit), |position| TokenCount(position as u32))
    }

    /// Hidden states are not cached, so their positions must be computed.
    pub(super) fn hit_limit(&self) -> TokenCount {
        let hidden = self.wanted.as_ref().and_then(|wanted| wanted.hidden_next);
        hidden.unwrap_or(TokenCount(u32::MAX))
    }
}

impl Runtime {
    /// Tells the capturer where the newest step writes.
    pub(super) fn begin_rows(&mut self) -> Option<StepId> {
        let capturer = self.memory.capturer.as_mut()?;
        let page = self.dimensions.layout.page.get();
        self.slots.clear();
        for part in &self.planned {
            let view = self.jobs[part.job].seat.as_ref()?.sequence.view();
            let (start, end) = (part.start.0, part.start.0 + part.len.0);
            let pages =
                (start / page..end.div_ceil(page)).zip(view.pages().skip((start / page) as usize));
            for (entry, id) in pages {
                let first = entry * page;
                let offsets = start.saturating_sub(first)..page.min(end - first);
                self.slots
                    .extend(offsets.map(|offset| id.0.wrapping_mul(page).wrapping_add(offset)));
            }
        }
        let begun = capturer.begin(&self.slots);
        begun.inspect_err(|error| tracing::warn!(%error, "a step will have no top-k rows")).ok()
    }

    /// A step whose rows are invalid still counts. The requests that wanted them are told so.
    pub(super) fn commit_rows(&mut self, step: Option<StepId>, output: &StepOutput) {
        let (Some(step), Some(capturer)) = (step, &mut self.memory.capturer) else { return };
        let committed = match &output.captured_rows {
            Some(rows) => capturer.commit_narrowed(step, rows),
            None => capturer.commit(step),
        };
        if let Err(error) = committed {
            tracing::warn!(%error, "a step has no top-k rows");
        }
    }

    /// Slices the newest step's hidden states, before the next pass overwrites them.
    pub(super) fn slice_hidden(&mut self) -> Result<(), HiddenError> {
        let (Some(hidden), Some(flight)) = (&mut self.hidden, self.in_flight.back_mut()) else {
            return Ok(());
        };
        if flight.hidden.is_some() {
            return Ok(());
        }
        let mut span = |part: &super::Part| {
            let job = self.jobs.seated(part.job, part.admission);
            let wants = job.is_some_and(|job| job.hit_limit() < part.start + part.len);
            let tokens = part.len.as_usize();
            Span { tokens, wanted_tokens: if wants { tokens } else { 0 } }
        };
        flight.hidden = Some(if flight.parts.iter().any(|part| span(part).wanted_tokens > 0) {
            hidden.slice(&flight.parts.iter().map(span).collect::<Vec<_>>())?
        } else {
            hidden.clear();
            Vec::new()
        });
        Ok(())
    }
}
