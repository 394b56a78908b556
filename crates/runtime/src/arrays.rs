//! The index arrays that FlashInfer and FlashAttention take, written into the caller's slices.

use std::iter;

use batchloom_pool_alloc::{PageId, PoolId, RowId};

use crate::{Batch, PageTable};

/// An integer type that a kernel takes. Every value written is below 2^31.
pub trait KernelInt: Copy {
    /// The slot of a token whose KV is not to be stored: -1, or if unsigned, slot 0 of the
    /// reserved page.
    const NO_SLOT: Self;

    /// Converts a position, a count or an id.
    fn from_index(index: u32) -> Self;
}

macro_rules! kernel_int {
    ($($int:ty: $none:literal),*) => {$(
        impl KernelInt for $int {
            const NO_SLOT: Self = $none;

            #[inline]
            fn from_index(index: u32) -> Self {
                index as Self
            }
        }
    )*};
}

kernel_int!(i32: -1, i64: -1, u32: 0);

/// An array could not be filled. The slice is unchanged.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message describes its variant")]
pub enum ArrayError {
    #[error("the array has {needed} elements, but the slice holds {len}")]
    TooShort { needed: usize, len: usize },
    #[error("a row has {needed} pages, but the block table is {width} wide")]
    TooNarrow { needed: usize, width: usize },
    #[error("row {0} lacks pages: the table has missed a batch")]
    StaleTable(RowId),
    #[error("the batch's contexts add up to {0} tokens, beyond what 32 bits can index")]
    TooManyTokens(u64),
}

/// One sequence of the padded batch, as this rank's attention sees it.
#[derive(Clone, Copy)]
struct Span {
    row: RowId,
    start: u32,
    len: u32,
    /// The first entry of the row that is read.
    first_page: u32,
    /// Tokens from that page on, this step's included.
    kv_len: u32,
}

/// A batch's arrays. Each method fills the front of a slice, and returns how much it filled.
///
/// A batch with a [bucket](Batch::bucket) is padded to it with sequences in row 0 and page 0. A
/// window table leaves out the pages before the window, and its lengths count from there. In a
/// unified pool, the arrays name slabs instead of pages.
#[derive(Debug, Clone, Copy)]
pub struct KernelArrays<'a> {
    pub(crate) table: &'a PageTable,
    pub(crate) batch: &'a Batch,
    pub(crate) part: u32,
}

type Filled = Result<usize, ArrayError>;

fn fill<T>(out: &mut [T], needed: usize, values: impl Iterator<Item = T>) -> Filled {
    let len = out.len();
    let out = out.get_mut(..needed).ok_or(ArrayError::TooShort { needed, len })?;
    iter::zip(out, values).for_each(|(out, value)| *out = value);
    Ok(needed)
}

impl<'a> KernelArrays<'a> {
    /// In a unified pool, the arrays for the layers in this part of each page, from 0 up to the
    /// pool's [weight](crate::Dimensions::slab_weights). Otherwise they are those of part 0.
    #[must_use]
    pub fn of_part(self, part: u32) -> Self {
        Self { part, ..self }
    }

    /// Sequences, with padding.
    pub fn sequences(&self) -> usize {
        self.batch.bucket().map_or(self.batch.entries().len(), |size| size as usize)
    }

    /// New tokens, with padding.
    pub fn tokens(&self) -> usize {
        match self.batch.bucket() {
            Some(size) => size as usize * self.table.dimensions.decode_tokens as usize,
            None => self.batch.token_count().as_usize(),
        }
    }

    /// Pages read, which is the length of [`kv_indices`](Self::kv_indices).
    pub fn pages(&self) -> usize {
        self.spans().map(|span| self.page_count(span) as usize).sum()
    }

    /// The absolute position of each new token.
    pub fn positions<T: KernelInt>(&self, out: &mut [T]) -> Filled {
        let positions = self.spans().flat_map(|span| span.start..span.start + span.len);
        fill(out, self.tokens(), positions.chain(iter::repeat(0)).map(T::from_index))
    }

    /// The slot that each new token's KV goes to. Padding, and under decode context parallelism
    /// another rank's tokens, get [`KernelInt::NO_SLOT`].
    pub fn slot_mapping<T: KernelInt>(&self, out: &mut [T]) -> Filled {
        self.check_rows()?;
        let (dcp, page) = (self.table.dimensions.dcp, self.table.dimensions.layout.page.get());
        let slots = self.batch.entries().iter().flat_map(|entry| {
            let row = self.table.row(entry.row);
            (entry.start.0..entry.end().0).map(move |position| {
                if position % dcp != self.table.dcp_rank {
                    return T::NO_SLOT;
                }
                let id = self.table.slabs.slab(row[(position / page) as usize].0, self.part);
                T::from_index((id * page + position % page) / dcp)
            })
        });
        fill(out, self.tokens(), slots.chain(iter::repeat(T::NO_SLOT)))
    }

    /// Cumulative new tokens. FlashAttention calls it `cu_seqlens_q`.
    pub fn qo_indptr<T: KernelInt>(&self, out: &mut [T]) -> Filled {
        self.cumulative(out, |span| span.len)
    }

    /// Cumulative pages.
    pub fn kv_indptr<T: KernelInt>(&self, out: &mut [T]) -> Filled {
        self.cumulative(out, |span| self.page_count(span))
    }

    /// Cumulative context tokens, this step's included.
    pub fn cu_seqlens_k<T: KernelInt>(&self, out: &mut [T]) -> Filled {
        self.cumulative(out, |span| span.kv_len)
    }

    /// Each sequence's context tokens, this step's included.
    pub fn cache_seqlens<T: KernelInt>(&self, out: &mut [T]) -> Filled {
        fill(out, self.sequences(), self.spans().map(|span| T::from_index(span.kv_len)))
    }

    /// Tokens in each sequence's last page. A full page counts as the page size.
    pub fn last_page_len<T: KernelInt>(&self, out: &mut [T]) -> Filled {
        let before_last = |span| self.page_count(span).saturating_sub(1) * self.rank_page();
        let lens = self.spans().map(|span| T::from_index(span.kv_len - before_last(span)));
        fill(out, self.sequences(), lens)
    }

    /// The sequences' pages, one list after another, with none to spare.
    pub fn kv_indices<T: KernelInt>(&self, out: &mut [T]) -> Filled {
        self.check_rows()?;
        let needed = fill(out, self.pages(), iter::empty())?;
        let mut rest = out;
        for span in self.spans() {
            let (list, after) = rest.split_at_mut(self.page_count(span) as usize);
            self.write_pages(span, list);
            rest = after;
        }
        Ok(needed)
    }

    /// The sequences' pages in rows of `width`, padded with page 0.
    pub fn block_table<T: KernelInt>(&self, width: usize, out: &mut [T]) -> Filled {
        self.check_rows()?;
        let widest = self.spans().map(|span| self.page_count(span) as usize).max().unwrap_or(0);
        if widest > width {
            return Err(ArrayError::TooNarrow { needed: widest, width });
        }
        let needed = fill(out, self.sequences().saturating_mul(width), iter::empty())?;
        for (span, row) in self.spans().zip(out[..needed].chunks_mut(width.max(1))) {
            self.write_pages(span, row);
        }
        Ok(needed)
    }

    /// Writes the span's pages, and page 0 after them.
    fn write_pages<T: KernelInt>(&self, span: Span, out: &mut [T]) {
        let pages = self.row_pages(span).unwrap_or_default();
        let (used, rest) = out.split_at_mut(pages.len());
        iter::zip(used, pages)
            .for_each(|(out, page)| *out = T::from_index(self.table.slabs.slab(page.0, self.part)));
        rest.fill(T::from_index(0));
    }

    fn row_pages(&self, span: Span) -> Option<&'a [PageId]> {
        let first = span.first_page as usize;
        self.table.row(span.row).get(first..first + self.page_count(span) as usize)
    }

    fn check_rows(&self) -> Result<(), ArrayError> {
        let page = self.table.dimensions.layout.page;
        let mut entries = self.batch.entries().iter();
        let stale =
            entries.find(|it| self.table.row(it.row).len() < page.pages_for(it.end()).as_usize());
        stale.map_or(Ok(()), |entry| Err(ArrayError::StaleTable(entry.row)))
    }

    fn cumulative<T: KernelInt>(&self, out: &mut [T], count: impl Fn(Span) -> u32) -> Filled {
        let total: u64 = self.spans().map(|span| u64::from(count(span))).sum();
        i32::try_from(total).map_err(|_| ArrayError::TooManyTokens(total))?;
        let sums = self.spans().scan(0, |sum, span| {
            *sum += count(span);
            Some(*sum)
        });
        fill(out, self.sequences() + 1, iter::once(0).chain(sums).map(T::from_index))
    }

    /// Tokens of a page that lie on one rank.
    fn rank_page(&self) -> u32 {
        self.table.dimensions.layout.page.get() / self.table.dimensions.dcp
    }

    fn page_count(&self, span: Span) -> u32 {
        span.kv_len.div_ceil(self.rank_page())
    }

    fn spans(&self) -> impl Iterator<Item = Span> + use<'a> {
        let PageTable { pool, ref dimensions, dcp_rank, .. } = *self.table;
        let (page, dcp) = (dimensions.layout.page.get(), dimensions.dcp.get());
        let window = dimensions.layout.window.filter(|_| pool == PoolId::Window);
        let real = self.batch.entries().iter().map(move |entry| {
            let first_read =
                window.map_or(0, |span| (entry.start.0 + 1).saturating_sub(span.get()));
            let first_page = first_read / page;
            let kv_len = (entry.end().0 - first_page * page).saturating_sub(dcp_rank).div_ceil(dcp);
            Span { row: entry.row, start: entry.start.0, len: entry.len.0, first_page, kv_len }
        });
        let len = dimensions.decode_tokens;
        let padding = Span { row: RowId(0), start: 0, len, first_page: 0, kv_len: len };
        real.chain(iter::repeat(padding)).take(self.sequences())
    }
}
