//! Ladders of buckets: the default ones, lookup, alignment and the cost of padding.

use std::{fmt, iter, num::NonZeroU32};

use crate::{Failure, Field, PolicyError, Reason, Value};

/// The largest bucket allowed. It bounds the table that makes lookup constant-time.
pub const MAX_BUCKET: u32 = 1 << 20;

/// A stretch of a default ladder: first size, last size, stride.
type Stretch = (u32, u32, usize);

const DECODE: &[Stretch] =
    &[(1, 2, 1), (4, 12, 4), (16, 256, 8), (272, 496, 16), (512, MAX_BUCKET, 32)];
const PREFILL: &[Stretch] = &[
    (4, 32, 4),
    (48, 256, 16),
    (288, 512, 32),
    (576, 1024, 64),
    (1280, 4096, 256),
    (4608, MAX_BUCKET, 512),
];
const SPECULATIVE: &[Stretch] =
    &[(1, 8, 1), (10, 32, 2), (40, 64, 4), (72, 256, 8), (272, MAX_BUCKET, 16)];

/// One captured size.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Bucket {
    /// Its place in [`Ladder::sizes`], and so in a list of captured graphs.
    pub index: u32,
    /// The size that a batch is padded to.
    pub size: u32,
}

/// What parallel attention requires of a batch's token count.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Alignment {
    /// Tokens for each request in a step: 1, or the width of a speculative draft.
    pub tokens_per_request: NonZeroU32,
    /// Tensor-parallel ranks of attention that split a gathered buffer; 1 if none is gathered.
    pub attention_tp: NonZeroU32,
    /// Context-parallel ranks of attention.
    pub attention_cp: NonZeroU32,
}

impl Default for Alignment {
    fn default() -> Self {
        let one = NonZeroU32::MIN;
        Self { tokens_per_request: one, attention_tp: one, attention_cp: one }
    }
}

impl Alignment {
    /// A bucket's tokens must be a multiple of this.
    pub fn multiple(&self) -> u64 {
        let [tp, cp] = [self.attention_tp, self.attention_cp].map(|ranks| u64::from(ranks.get()));
        if tp.is_multiple_of(cp) { tp } else { tp * cp }
    }
}

/// What a ladder costs on some traffic. The sums stop at `u64::MAX`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Padding {
    /// Real entries, over all steps that have a bucket.
    pub real: u64,
    /// Padding entries added to those steps.
    pub padded: u64,
    /// Steps above the largest bucket.
    pub eager_steps: u64,
}

impl Padding {
    /// The share of all entries computed that are padding.
    pub fn fraction(&self) -> f64 {
        self.padded as f64 / (self.real as f64 + self.padded as f64).max(1.0)
    }
}

/// Buckets in increasing order; at least one.
#[derive(Clone, PartialEq, Eq)]
pub struct Ladder {
    sizes: Vec<u32>,
    /// For each batch size up to the top, the index of its bucket.
    index_by_batch: Vec<u32>,
}

pub(crate) fn check_increasing(sizes: &[i128]) -> Result<(), Failure> {
    let (reason, message) = if sizes.is_empty() {
        (Reason::Empty, "needs at least one bucket".to_owned())
    } else if let Some(size) = sizes.iter().find(|&&size| size < 1) {
        (Reason::NotPositive, format!("buckets must be at least 1, but one is {size}"))
    } else if let Some([before, after]) = sizes.array_windows().find(|[a, b]| a >= b) {
        (Reason::NotIncreasing, format!("buckets must increase, but {after} follows {before}"))
    } else {
        return Ok(());
    };
    Err(Field::CudaGraphBs.fails(reason, message))
}

impl Ladder {
    /// A ladder of exactly these sizes.
    pub fn new(sizes: &[u32]) -> Result<Self, PolicyError> {
        let wide: Vec<i128> = sizes.iter().map(|&size| size.into()).collect();
        check_increasing(&wide)?;
        Field::CudaGraphBs.up_to(wide[wide.len() - 1], MAX_BUCKET)?;
        Ok(Self::from_checked(sizes.to_vec()))
    }

    /// The default ladder for decoding, in requests, ending at `cap`.
    pub fn decode(cap: impl Into<i128>) -> Result<Self, PolicyError> {
        Self::climb(DECODE, cap.into())
    }

    /// The default ladder for prefill, in tokens, ending at `cap`.
    pub fn prefill(cap: impl Into<i128>) -> Result<Self, PolicyError> {
        Self::climb(PREFILL, cap.into())
    }

    /// The default ladder for speculative decoding, in requests, ending at `cap`. It is finer than
    /// [`decode`](Self::decode), since each padding entry costs a whole draft.
    pub fn speculative(cap: impl Into<i128>) -> Result<Self, PolicyError> {
        Self::climb(SPECULATIVE, cap.into())
    }

    fn climb(stretches: &[Stretch], cap: i128) -> Result<Self, PolicyError> {
        let cap = Field::MaxBs.up_to(cap, MAX_BUCKET)?;
        let sizes =
            stretches.iter().flat_map(|&(first, last, stride)| (first..=last).step_by(stride));
        Ok(Self::from_checked(sizes.take_while(|&size| size < cap).chain([cap]).collect()))
    }

    pub(crate) fn from_checked(sizes: Vec<u32>) -> Self {
        let mut index_by_batch = Vec::with_capacity(sizes[sizes.len() - 1] as usize + 1);
        for (index, &size) in (0..).zip(&sizes) {
            index_by_batch.resize(size as usize + 1, index);
        }
        Self { sizes, index_by_batch }
    }

    /// The buckets, smallest first.
    pub fn sizes(&self) -> &[u32] {
        &self.sizes
    }

    /// The largest bucket.
    #[inline]
    pub fn top(&self) -> u32 {
        self.index_by_batch.len() as u32 - 1
    }

    /// The smallest bucket that holds `batch`, in constant time.
    #[inline]
    pub fn bucket(&self, batch: u32) -> Option<Bucket> {
        let index = *self.index_by_batch.get(batch as usize)?;
        Some(Bucket { index, size: self.sizes[index as usize] })
    }

    /// The buckets whose tokens divide evenly among the ranks, cut off at `table_rows` rounded up
    /// to [`Alignment::multiple`]. The top may be lost; [`Policy::aligned`](crate::Policy::aligned)
    /// checks for that.
    pub fn aligned(&self, alignment: Alignment, table_rows: u32) -> Result<Self, PolicyError> {
        let multiple = alignment.multiple();
        let width = u64::from(alignment.tokens_per_request.get());
        let limit = u64::from(table_rows).next_multiple_of(multiple);
        let cut = self.sizes.iter().map(|&size| limit.min(size.into()));
        let even = cut.filter(|&size| size > 0 && (size * width).is_multiple_of(multiple));
        let mut sizes: Vec<u32> = even.map(|size| size as u32).collect();
        sizes.dedup();
        if sizes.is_empty() {
            let top = limit.min(self.top().into());
            let message = format!(
                "no bucket up to {top}, at a width of {width}, has a multiple of {multiple} tokens"
            );
            return Err(Field::CudaGraphBs.fails(Reason::Empty, message).into());
        }
        Ok(Self::from_checked(sizes))
    }

    /// The padding on traffic where `steps_by_size[n]` steps had a batch of `n`. Size 0 is ignored.
    pub fn padding(&self, steps_by_size: &[u64]) -> Padding {
        let mut padding = Padding::default();
        let add = |sum: &mut u64, steps: u64, each: u32| {
            *sum = sum.saturating_add(steps.saturating_mul(each.into()))
        };
        for (batch, &steps) in iter::zip(0..=u32::MAX, steps_by_size).skip(1) {
            match self.bucket(batch) {
                Some(bucket) => {
                    add(&mut padding.real, steps, batch);
                    add(&mut padding.padded, steps, bucket.size - batch);
                }
                None => add(&mut padding.eager_steps, steps, 1),
            }
        }
        padding
    }
}

impl fmt::Debug for Ladder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ladder").field(&self.sizes).finish()
    }
}

impl From<&Ladder> for Value {
    fn from(ladder: &Ladder) -> Self {
        ladder.sizes.clone().into()
    }
}
