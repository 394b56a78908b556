//! Ids and counts, one type for each unit so that pages are never mistaken for tokens.

use std::{
    fmt,
    num::NonZeroU32,
    ops::{Add, AddAssign, Sub, SubAssign},
};

macro_rules! number {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(bytemuck::Pod, bytemuck::Zeroable)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        #[repr(transparent)]
        pub struct $name(pub u32);

        impl $name {
            /// The number as an index or a length.
            #[inline]
            pub const fn as_usize(self) -> usize {
                self.0 as usize
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

number! {
    /// A KV page. Token `i` of the page lives in KV slot `page * page size + i`.
    PageId;
    /// A slot that holds one whole recurrent state.
    SlotId;
    /// A row of the page table, which one request uses while it runs.
    RowId;
    /// A number of KV pages.
    PageCount;
    /// A number of recurrent-state slots.
    SlotCount;
    /// A number of page-table rows.
    RowCount;
    /// A number of tokens, or a position in a sequence.
    TokenCount;
}

macro_rules! arithmetic {
    ($($name:ident),*) => {$(
        impl $name {
            /// The difference, or zero if `other` is larger.
            #[inline]
            pub const fn saturating_sub(self, other: Self) -> Self {
                Self(self.0.saturating_sub(other.0))
            }
        }

        impl Add for $name {
            type Output = Self;
            #[inline]
            fn add(self, other: Self) -> Self {
                Self(self.0 + other.0)
            }
        }

        impl Sub for $name {
            type Output = Self;
            #[inline]
            fn sub(self, other: Self) -> Self {
                Self(self.0 - other.0)
            }
        }

        impl AddAssign for $name {
            #[inline]
            fn add_assign(&mut self, other: Self) {
                self.0 += other.0;
            }
        }

        impl SubAssign for $name {
            #[inline]
            fn sub_assign(&mut self, other: Self) {
                self.0 -= other.0;
            }
        }
    )*};
}

impl From<PageId> for u32 {
    fn from(page: PageId) -> Self {
        page.0
    }
}

arithmetic!(PageCount, SlotCount, RowCount, TokenCount);

impl TokenCount {
    /// The length of `tokens`, capped at `u32::MAX`, which no pool holds.
    #[inline]
    pub fn of<T>(tokens: &[T]) -> Self {
        Self(u32::try_from(tokens.len()).unwrap_or(u32::MAX))
    }
}

/// Tokens in one page: any number from 1 up.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct PageSize(NonZeroU32);

impl PageSize {
    /// `None` for zero.
    pub const fn new(tokens: u32) -> Option<Self> {
        match NonZeroU32::new(tokens) {
            Some(tokens) => Some(Self(tokens)),
            None => None,
        }
    }

    /// Tokens in one page.
    #[inline]
    pub const fn get(self) -> u32 {
        self.0.get()
    }

    /// Pages needed to hold `tokens`, the last one perhaps in part.
    #[inline]
    pub const fn pages_for(self, tokens: TokenCount) -> PageCount {
        PageCount(tokens.0.div_ceil(self.get()))
    }

    /// Pages that `tokens` fill completely.
    #[inline]
    pub const fn whole_pages(self, tokens: TokenCount) -> PageCount {
        PageCount(tokens.0 / self.get())
    }

    /// Tokens that `pages` hold, capped at `u32::MAX`.
    #[inline]
    pub const fn tokens_in(self, pages: PageCount) -> TokenCount {
        TokenCount(pages.0.saturating_mul(self.get()))
    }

    /// The last page boundary at or before `tokens`.
    #[inline]
    pub const fn round_down(self, tokens: TokenCount) -> TokenCount {
        self.tokens_in(self.whole_pages(tokens))
    }
}

impl fmt::Display for PageSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
