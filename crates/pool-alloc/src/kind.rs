//! The kinds of pool, as types for handles and as values for code that treats them alike.

use std::{
    fmt,
    ops::{AddAssign, Index, IndexMut},
};

use bytemuck::Pod;

use crate::{PageCount, PageId, RowCount, RowId, SlotCount, SlotId};

/// What a pool hands out. It keeps one pool's handles out of another.
pub trait Kind: fmt::Debug + Send + Sync + 'static {
    /// The type of one id. It wraps a `u32`.
    type Id: Pod;
    /// The type of a number of ids. It wraps a `u32`.
    type Count: Pod;
    /// This kind as a value.
    const POOL: PoolId;
}

macro_rules! kinds {
    ($($(#[$doc:meta])* $name:ident: $id:ty, $count:ty, $plural:literal;)*) => {
        /// A [`Kind`] as a value. It displays as what the pool holds, such as "KV pages".
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        pub enum PoolId {
            $($(#[$doc])* $name,)*
        }

        impl PoolId {
            /// Every kind of pool.
            pub const ALL: [Self; POOLS] = [$(Self::$name),*];
        }

        impl fmt::Display for PoolId {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$name => $plural,)* })
            }
        }

        $(
            $(#[$doc])*
            #[derive(Debug)]
            pub enum $name {}

            impl Kind for $name {
                type Id = $id;
                type Count = $count;
                const POOL: PoolId = PoolId::$name;
            }
        )*
    };
}

const POOLS: usize = 5;

kinds! {
    /// KV pages of the layers that attend to the whole context.
    Full: PageId, PageCount, "KV pages";
    /// KV pages of the sliding-window layers.
    Window: PageId, PageCount, "window pages";
    /// Recurrent states at full precision.
    State: SlotId, SlotCount, "state slots";
    /// Cached recurrent states, quantised to int8.
    Checkpoint: SlotId, SlotCount, "checkpoint slots";
    /// Rows of the page table.
    Row: RowId, RowCount, "request rows";
}

/// One count for each pool, in that pool's own unit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct PerPool([u32; POOLS]);

impl PerPool {
    /// Takes each pool's count from `count`.
    #[inline(always)]
    pub fn from_fn(mut count: impl FnMut(PoolId) -> u32) -> Self {
        // `array::map` is not always inlined, and this runs for each request in each step.
        let [a, b, c, d, e] = PoolId::ALL;
        Self([count(a), count(b), count(c), count(d), count(e)])
    }

    /// `count` for `pool`, and zero for the others.
    #[inline]
    pub fn only(pool: PoolId, count: u32) -> Self {
        Self::from_fn(|other| if other == pool { count } else { 0 })
    }

    /// Each difference, or zero where `other` has more.
    #[inline]
    pub fn saturating_sub(self, other: Self) -> Self {
        Self::from_fn(|pool| self[pool].saturating_sub(other[pool]))
    }

    /// The sum of the counts, each multiplied by its pool's weight.
    #[inline]
    pub fn weighted(self, weights: Self) -> u64 {
        let terms = self
            .0
            .iter()
            .zip(weights.0)
            .map(|(&count, weight)| u64::from(count) * u64::from(weight));
        terms.fold(0, u64::saturating_add)
    }

    /// Whether every count is zero.
    #[inline]
    pub fn is_zero(&self) -> bool {
        self.0 == [0; POOLS]
    }
}

impl Index<PoolId> for PerPool {
    type Output = u32;
    #[inline]
    fn index(&self, pool: PoolId) -> &u32 {
        &self.0[pool as usize]
    }
}

impl IndexMut<PoolId> for PerPool {
    #[inline]
    fn index_mut(&mut self, pool: PoolId) -> &mut u32 {
        &mut self.0[pool as usize]
    }
}

/// Saturates, so that a sum of wishes can exceed every pool without wrapping.
impl AddAssign for PerPool {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        *self = Self::from_fn(|pool| self[pool].saturating_add(other[pool]));
    }
}
