//! The move-only handle to ids taken from a pool.

use std::{fmt, marker::PhantomData, mem};

use bytemuck::{cast, cast_slice};

use crate::Kind;

/// Tells one pool from another of the same kind.
pub(crate) type Brand = u64;

/// Ids taken from one [`Pool`](crate::Pool), in order.
///
/// A handle can be split and joined but not cloned, so each id has one holder. Dropping a
/// non-empty one leaks its ids.
#[must_use = "ids leak unless they go back through `Pool::free`"]
pub struct Held<K> {
    pub(crate) ids: Vec<u32>,
    /// Meaningless while `ids` is empty: an empty handle suits any pool.
    pub(crate) brand: Brand,
    kind: PhantomData<K>,
}

/// A handle was offered to a pool, or joined to a handle, that it did not come from.
#[derive(Debug, thiserror::Error)]
#[error("these {} belong to another pool", K::POOL)]
pub struct Foreign<K: Kind>(
    /// The refused handle, unchanged.
    pub Held<K>,
);

impl<K: Kind> Held<K> {
    /// A handle that holds nothing.
    pub const fn new() -> Self {
        Self { ids: Vec::new(), brand: 0, kind: PhantomData }
    }

    /// The ids.
    #[inline]
    pub fn ids(&self) -> &[K::Id] {
        cast_slice(&self.ids)
    }

    /// The ids as plain numbers, for kernels and audits.
    #[inline]
    pub fn raw(&self) -> &[u32] {
        &self.ids
    }

    /// How many ids are held.
    #[inline]
    pub fn len(&self) -> K::Count {
        cast(self.ids.len() as u32)
    }

    /// Whether nothing is held.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    /// Makes room for `total` ids, so that growing to that many does not touch the heap.
    pub fn make_room(&mut self, total: K::Count) {
        self.ids.reserve(index::<K>(total).saturating_sub(self.ids.len()));
    }

    /// Keeps the first `keep` ids and returns the rest, if any.
    pub fn split_off(&mut self, keep: K::Count) -> Self {
        match index::<K>(keep) {
            0 => mem::take(self),
            keep => {
                let ids = self.ids.split_off(keep.min(self.ids.len()));
                Self { ids, brand: self.brand, kind: PhantomData }
            }
        }
    }

    /// Returns the first `count` ids, or all if there are fewer, and keeps the rest.
    pub fn split_front(&mut self, count: K::Count) -> Self {
        if index::<K>(count) == 0 {
            return Self::new();
        }
        let rest = self.split_off(count);
        mem::replace(self, rest)
    }

    /// Adds `other`'s ids at the end.
    pub fn append(&mut self, mut other: Self) -> Result<(), Foreign<K>> {
        if self.is_empty() {
            *self = other;
        } else if other.suits(self.brand) {
            self.ids.append(&mut other.ids);
        } else {
            return Err(Foreign(other));
        }
        Ok(())
    }

    /// Returns spare heap memory once at least half of it is unused.
    pub fn compact(&mut self) {
        if self.ids.len() < self.ids.capacity() / 2 {
            self.ids.shrink_to_fit();
        }
    }

    #[inline]
    pub(crate) fn suits(&self, brand: Brand) -> bool {
        self.is_empty() || self.brand == brand
    }

    /// Lets a test of a checker corrupt the handle.
    #[cfg(feature = "faults")]
    #[doc(hidden)]
    pub fn corrupt(&mut self) -> &mut Vec<u32> {
        &mut self.ids
    }
}

#[inline]
pub(crate) fn index<K: Kind>(count: K::Count) -> usize {
    cast::<_, u32>(count) as usize
}

impl<K: Kind> Default for Held<K> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K: Kind> fmt::Debug for Held<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", K::POOL, self.ids)
    }
}
