//! One step's work for the worker, and the worker's answer.

use std::ops::Range;

use batchloom_invariants::Finding;
use batchloom_pool_alloc::{PageCount, PageId, PoolId, RowId, SlotId, Step, TokenCount};
use batchloom_prefix_cache::{Order, Token};

use crate::{RequestId, ownership::Claims};

/// What a step does for a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Work {
    /// Compute known tokens: a prompt, a chunk of one, or after a retraction the output too.
    Prefill,
    /// Compute the newest token, and then any drafts, which the worker proposes.
    Decode,
    /// [`Decode`](Self::Decode) of the token that the step before samples for this row. The runtime
    /// has not seen it yet, so the input is a placeholder.
    DecodePending,
}

/// One request's part of a step. It writes KV at positions `start..start + len`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Entry {
    /// Whose work this is.
    pub request: RequestId,
    /// Its row of the page tables.
    pub row: RowId,
    /// The slot of its recurrent state, if the model has one.
    pub state: Option<SlotId>,
    /// What to do.
    pub work: Work,
    /// The first position to compute.
    pub start: TokenCount,
    /// How many positions.
    pub len: TokenCount,
    /// Set for a chunk that does not end the prompt: the token that follows it.
    pub next: Option<Token>,
    /// Tokens that the request may still generate, this step's included.
    pub outputs_left: u32,
    /// Whether the request is new to its row, so that [`Batch::context`] has its earlier tokens.
    pub admitted: bool,
    /// For a transfer, the first entry of the window table that has a page. The window KV of earlier
    /// positions is not wanted.
    pub window_from: PageCount,
    pub(crate) input: Range<usize>,
    pub(crate) orders: Range<usize>,
}

impl Entry {
    /// Whether the worker must sample a token after the last position.
    #[inline]
    pub fn samples(&self) -> bool {
        self.next.is_none() && self.outputs_left > 0
    }

    /// The position after the last.
    #[inline]
    pub fn end(&self) -> TokenCount {
        self.start + self.len
    }
}

/// Pages to write into a row of a page table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TableUpdate<'a> {
    /// [`PoolId::Full`] or [`PoolId::Window`].
    pub pool: PoolId,
    /// The row.
    pub row: RowId,
    /// The entry of the first page.
    pub start: PageCount,
    /// The pages.
    pub pages: &'a [PageId],
}

/// Changes to the worker's maps, in the order in which they were made.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Changes {
    writes: Vec<(PoolId, RowId, PageCount, Range<usize>)>,
    pages: Vec<PageId>,
    /// Each id with where its slabs lie in `slabs`.
    pub(crate) bindings: Vec<(PoolId, u32, Range<usize>)>,
    pub(crate) slabs: Vec<u32>,
}

impl Changes {
    pub(crate) fn write(&mut self, pool: PoolId, row: RowId, start: PageCount, pages: &[PageId]) {
        if !pages.is_empty() {
            let first = self.pages.len();
            self.pages.extend_from_slice(pages);
            self.writes.push((pool, row, start, first..self.pages.len()));
        }
    }

    pub(crate) fn clear(&mut self) {
        self.writes.clear();
        self.pages.clear();
        self.bindings.clear();
        self.slabs.clear();
    }
}

/// A step. [`Runtime::plan`](crate::Runtime::plan) refills one, so its buffers are reused.
///
/// A worker applies the [bindings](Self::bindings) and the [table updates](Self::table_updates),
/// starts the [transfers](Self::transfers), and runs a forward pass over the [entries](Self::entries).
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Batch {
    pub(crate) step: Step,
    pub(crate) bucket: Option<u32>,
    pub(crate) entries: Vec<Entry>,
    pub(crate) transfers: Vec<Entry>,
    pub(crate) token_count: u32,
    pub(crate) tokens: Vec<Token>,
    pub(crate) orders: Vec<Order>,
    pub(crate) changes: Changes,
    pub(crate) claims: [Claims; 2],
    pub(crate) audited_tables: usize,
}

impl Batch {
    /// A decode batch that is all padding, on which to
    /// [capture a graph](crate::ModelWorker::capture_graph). It touches page 0 alone.
    ///
    /// ```
    /// # use batchloom_runtime::*;
    /// # let runtime = Runtime::new(&Settings { capacity: Some(4096), ..Settings::default() })?;
    /// let (table, batch) = (PageTable::full(runtime.dimensions()), Batch::padding(3));
    /// let (mut slots, mut pages) = ([7i64; 3], [7i32; 3]);
    /// table.arrays(&batch).slot_mapping(&mut slots)?;
    /// table.arrays(&batch).kv_indices(&mut pages)?;
    /// assert_eq!((slots, pages), ([-1; 3], [0; 3]));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn padding(requests: u32) -> Self {
        Self { bucket: Some(requests), ..Self::default() }
    }

    /// The step's number.
    pub fn step(&self) -> Step {
        self.step
    }

    /// The forward pass: prefills, then decodes. It is empty if the step only starts transfers.
    #[inline]
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// On a decode node, the requests whose prefill another machine is to do, orders included. Report
    /// the end of each to [`Runtime::end_transfer`](crate::Runtime::end_transfer).
    pub fn transfers(&self) -> &[Entry] {
        &self.transfers
    }

    /// Whether the forward pass only decodes.
    pub fn is_decode(&self) -> bool {
        self.entries.first().is_some_and(|entry| entry.work != Work::Prefill)
    }

    /// The size of the graph to replay. `None` means that the step runs without one: it has a
    /// prefill, is too large, or had no room to give every entry all its drafts.
    pub fn bucket(&self) -> Option<u32> {
        self.bucket
    }

    /// The input of one of this batch's entries: all of a prefill's tokens, or a decode's first.
    #[inline]
    pub fn input(&self, entry: &Entry) -> &[Token] {
        &self.tokens[entry.input.clone()]
    }

    /// If the entry was just [admitted](Entry::admitted), the tokens before its input.
    pub fn context(&self, entry: &Entry) -> &[Token] {
        let len = if entry.admitted { entry.start.as_usize() } else { 0 };
        &self.tokens[entry.input.start - len..entry.input.start]
    }

    /// What to do to the entry's recurrent state.
    #[inline]
    pub fn orders(&self, entry: &Entry) -> &[Order] {
        &self.orders[entry.orders.clone()]
    }

    /// What has changed in the page tables since the last step. Later updates win.
    pub fn table_updates(&self) -> impl Iterator<Item = TableUpdate<'_>> {
        self.changes.writes.iter().map(|&(pool, row, start, ref pages)| TableUpdate {
            pool,
            row,
            start,
            pages: &self.changes.pages[pages.clone()],
        })
    }

    /// In a unified pool, each id that was just taken, with the slabs that now back it.
    pub fn bindings(&self) -> impl Iterator<Item = (PoolId, u32, &[u32])> {
        let Changes { bindings, slabs, .. } = &self.changes;
        bindings.iter().map(|(pool, id, at)| (*pool, *id, &slabs[at.clone()]))
    }

    /// On a step that the host has audited, what each page table must hold after the updates.
    /// Audit the device's copy against these, and return [findings](StepOutput::findings).
    pub fn claims(&self) -> &[Claims] {
        &self.claims[..self.audited_tables]
    }

    /// The positions that the forward pass computes, without padding.
    pub fn token_count(&self) -> TokenCount {
        TokenCount(self.token_count)
    }

    #[inline]
    pub(crate) fn push(&mut self, entry: Entry) {
        self.token_count += entry.len.0;
        self.entries.push(entry);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.transfers.is_empty()
    }

    pub(crate) fn clear(&mut self) {
        (self.bucket, self.token_count, self.audited_tables) = (None, 0, 0);
        self.entries.clear();
        self.transfers.clear();
        self.tokens.clear();
        self.orders.clear();
        self.changes.clear();
    }
}

/// What a step produced.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct StepOutput {
    tokens: Vec<Token>,
    ends: Vec<usize>,
    /// Faults that an audit of the worker's page tables found, in this step or an earlier one.
    pub findings: Vec<Finding>,
    /// Top-k rows that the device has narrowed, if the capturer's hook was not called.
    pub captured_rows: Option<Vec<u8>>,
}

impl StepOutput {
    /// Adds the next entry's tokens: none unless it [samples](Entry::samples), otherwise the
    /// accepted drafts and one token more, up to [`outputs_left`](Entry::outputs_left) in all.
    #[inline]
    pub fn push(&mut self, tokens: &[Token]) {
        match tokens {
            &[token] => self.tokens.push(token),
            _ => self.tokens.extend_from_slice(tokens),
        }
        self.ends.push(self.tokens.len());
    }

    /// Empties it, and keeps its buffers.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.ends.clear();
        self.findings.clear();
        self.captured_rows = None;
    }

    /// Each entry's tokens.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[Token]> {
        let mut start = 0;
        self.ends.iter().map(move |&end| &self.tokens[std::mem::replace(&mut start, end)..end])
    }
}
