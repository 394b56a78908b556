//! Reading rows by position, and keeping a request's own from the moment it has them.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::{Capturer, Layout, OpenError, ReadError, Rows, buffer::Buffer};

/// The part of the budget that open requests share.
#[derive(Debug)]
pub(crate) struct Allowance {
    limit_bytes: u64,
    free_bytes: Arc<AtomicU64>,
}

impl Allowance {
    pub(crate) fn new(limit_bytes: u64) -> Self {
        Self { limit_bytes, free_bytes: Arc::new(limit_bytes.into()) }
    }
}

/// Returns its bytes when dropped, so that no way of ending a request can leak them.
#[derive(Debug)]
struct Reservation {
    bytes: u64,
    free_bytes: Arc<AtomicU64>,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.free_bytes.fetch_add(self.bytes, Relaxed);
    }
}

/// One request's rows, as they were when its tokens were sampled.
///
/// A position's row is copied in once, by [`Capturer::collect`]. Nothing that later happens to the
/// request's pages changes it: not a swap for cached duplicates, eviction, or recomputation.
#[derive(Debug)]
pub struct RequestRows {
    layout: Layout,
    bytes: Buffer,
    prompt_tokens: usize,
    /// The positions that `bytes` has room for.
    room: Range<usize>,
    /// The first position not yet collected.
    next: usize,
    missing: Vec<Range<usize>>,
    reservation: Reservation,
}

impl RequestRows {
    /// The positions collected so far that had no row. If there are any, `finish` will fail.
    pub fn missing(&self) -> &[Range<usize>] {
        &self.missing
    }

    /// Notes a retraction that leaves the request `seqlen` tokens of prompt and output.
    ///
    /// Rows behind a sampled token stay. If none was sampled yet, the first will come from the
    /// repeated prefill, so the rows must too.
    pub fn retract(&mut self, seqlen: usize) {
        self.truncate(if seqlen > self.prompt_tokens { seqlen - 1 } else { 0 });
    }

    /// The rows of positions `start..seqlen - 1`, where `seqlen` counts the prompt and all output.
    pub fn finish(mut self, seqlen: usize) -> Result<Rows, ReadError> {
        let end = seqlen.saturating_sub(1);
        self.truncate(end);
        add_gap(&mut self.missing, self.next..end);
        if !self.missing.is_empty() {
            return Err(ReadError::Missing { positions: self.missing });
        }
        Ok(Rows::narrowed(&self.layout, self.next - self.room.start, self.bytes))
    }

    fn truncate(&mut self, end: usize) {
        self.next = self.next.min(end).max(self.room.start);
        self.missing.retain_mut(|gap| {
            gap.end = gap.end.min(end);
            gap.start < gap.end
        });
    }
}

fn add_gap(gaps: &mut Vec<Range<usize>>, gap: Range<usize>) {
    match gaps.last_mut() {
        _ if gap.is_empty() => {}
        Some(last) if last.end == gap.start => last.end = gap.end,
        _ => gaps.push(gap),
    }
}

impl Capturer {
    /// Whether [`Capturer::open`] can ever succeed for this request, for refusing it on arrival.
    /// Returns the bytes that it would reserve.
    pub fn check_request(
        &self,
        start: usize,
        prompt_tokens: usize,
        max_output_tokens: usize,
    ) -> Result<u64, OpenError> {
        if start > prompt_tokens {
            return Err(OpenError::StartBeyondPrompt { start, prompt_tokens });
        }
        let rows = (prompt_tokens - start).saturating_add(max_output_tokens).saturating_sub(1);
        let needed_bytes = (rows as u64).saturating_mul(self.layout().row_bytes() as u64);
        let limit_bytes = self.allowance.limit_bytes;
        if needed_bytes > limit_bytes {
            return Err(OpenError::NeverFits { needed_bytes, limit_bytes });
        }
        Ok(needed_bytes)
    }

    /// Reserves room for a request's rows from position `start` on, until it is finished or dropped.
    pub fn open(
        &mut self,
        start: usize,
        prompt_tokens: usize,
        max_output_tokens: usize,
    ) -> Result<RequestRows, OpenError> {
        let needed_bytes = self.check_request(start, prompt_tokens, max_output_tokens)?;
        let free_bytes = Arc::clone(&self.allowance.free_bytes);
        free_bytes
            .fetch_update(Relaxed, Relaxed, |free| free.checked_sub(needed_bytes))
            .map_err(|free_bytes| OpenError::Wait { needed_bytes, free_bytes })?;
        let reservation = Reservation { bytes: needed_bytes, free_bytes };
        let bytes = usize::try_from(needed_bytes).ok().and_then(Buffer::zeroed);
        let bytes = bytes.ok_or(OpenError::OutOfMemory(needed_bytes))?;
        Ok(RequestRows {
            layout: self.layout().clone(),
            room: start..start.saturating_add(bytes.len() / self.layout().row_bytes()),
            bytes,
            prompt_tokens,
            next: start,
            missing: Vec::new(),
            reservation,
        })
    }

    /// Copies into `request` the rows that it lacks among its first `tokens` positions.
    ///
    /// Call it at admission with the length of the prefix hit, and after each commit with the
    /// number of tokens computed and accepted, before `pages` are swapped or freed. A position
    /// without a row is noted in [`RequestRows::missing`].
    pub fn collect<P: Copy + Into<u32>>(
        &mut self,
        request: &mut RequestRows,
        pages: &[P],
        tokens: usize,
    ) -> Result<(), ReadError> {
        if !Arc::ptr_eq(&request.reservation.free_bytes, &self.allowance.free_bytes) {
            return Err(ReadError::OtherCapturer);
        }
        // A surplus step may compute the last token, whose row is never returned.
        let limit = request.room.end;
        if tokens.saturating_sub(1) > limit {
            return Err(ReadError::BeyondReservation { end: tokens, limit });
        }
        let positions = request.next..tokens.min(limit).max(request.next);
        let slots = self.slots(pages, positions.clone())?;
        let row_bytes = self.layout().row_bytes();
        let out = &mut request.bytes[(request.next - request.room.start) * row_bytes..];
        for ((position, slot), out) in slots.zip(out.chunks_exact_mut(row_bytes)) {
            match self.store.read(slot) {
                Some(row) => out.copy_from_slice(row),
                None => add_gap(&mut request.missing, position..position + 1),
            }
        }
        request.next = positions.end;
        Ok(())
    }

    /// The first of `positions` that has no row, or their end. An engine that cuts a prefix hit
    /// there recomputes the rest, instead of failing the request for missing rows.
    pub fn first_missing<P: Copy + Into<u32>>(
        &self,
        pages: &[P],
        positions: Range<usize>,
    ) -> Result<usize, ReadError> {
        let mut slots = self.slots(pages, positions.clone())?;
        let gap = slots.find(|&(_, slot)| self.store.lookup(slot).is_none());
        Ok(gap.map_or(positions.end, |(position, _)| position))
    }

    /// The rows now at positions `start..seqlen - 1` of a page table; none if `start` is beyond
    /// them. After a swap or a retraction these are not the request's own: use [`RequestRows`].
    pub fn read<P: Copy + Into<u32>>(
        &self,
        pages: &[P],
        start: usize,
        seqlen: usize,
    ) -> Result<Rows, ReadError> {
        let (mut rows, mut positions) = (Vec::new(), Vec::new());
        for (position, slot) in self.slots(pages, start..seqlen.saturating_sub(1))? {
            match self.store.lookup(slot) {
                Some(row) => rows.push(row),
                None => add_gap(&mut positions, position..position + 1),
            }
        }
        if !positions.is_empty() {
            return Err(ReadError::Missing { positions });
        }
        let row_bytes = self.layout().row_bytes();
        let len = rows.len().saturating_mul(row_bytes);
        let mut bytes = Buffer::zeroed(len).ok_or(ReadError::OutOfMemory(len as u64))?;
        for (out, &row) in bytes.chunks_exact_mut(row_bytes).zip(&rows) {
            out.copy_from_slice(self.store.row(row));
        }
        Ok(Rows::narrowed(self.layout(), rows.len(), bytes))
    }

    /// Each position with its slot.
    fn slots<'a, P: Copy + Into<u32>>(
        &self,
        pages: &'a [P],
        positions: Range<usize>,
    ) -> Result<impl Iterator<Item = (usize, usize)> + use<'a, P>, ReadError> {
        let size = self.config.page_tokens as usize;
        if !positions.is_empty() && positions.end.div_ceil(size) > pages.len() {
            return Err(ReadError::ShortPageTable { pages: pages.len(), tokens: positions.end });
        }
        Ok(positions.map(move |at| (at, pages[at / size].into() as usize * size + at % size)))
    }
}
