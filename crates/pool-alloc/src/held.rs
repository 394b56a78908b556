//! The move-only handle to ids taken from a pool.

use std::{fmt, marker::PhantomData, mem};

use bytemuck::{cast, cast_slice};

use crate::Kind;

/// Tells one pool from another of the same kind.
pub(crate) type Brand = u32;

/// Ids taken from one [`Pool`](crate::Pool), in order.
///
/// A handle can be split and joined but not cloned, so each id has one holder. Dropping a
/// non-empty one leaks its ids.
#[must_use = "ids leak unless they go back through `Pool::free`"]
pub struct Held<K> {
    pub(crate) ids: Vec<u32>,
    /// This many of `ids` have been freed, and wait to be shifted out together.
    front: u32,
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
        Self { ids: Vec::new(), front: 0, brand: 0, kind: PhantomData }
    }

    /// The ids.
    #[inline]
    pub fn ids(&self) -> &[K::Id] {
        cast_slice(self.raw())
    }

    /// The ids as plain numbers, for kernels and audits.
    #[inline]
    pub fn raw(&self) -> &[u32] {
        &self.ids[self.front as usize..]
    }

    /// How many ids are held.
    #[inline]
    pub fn len(&self) -> K::Count {
        cast(self.ids.len() as u32 - self.front)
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
                let ids = self.raw().get(keep..).unwrap_or_default().to_vec();
                self.drop_back(ids.len());
                Self { ids, front: 0, brand: self.brand, kind: PhantomData }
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
    pub fn append(&mut self, other: Self) -> Result<(), Foreign<K>> {
        if self.is_empty() {
            *self = other;
        } else if other.suits(self.brand) {
            self.ids.extend_from_slice(other.raw());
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

    /// Forgets the first `count` ids. Shifting only once half are gone keeps that constant in time,
    /// for a window that slides by one page in each step.
    pub(crate) fn drop_front(&mut self, count: usize) {
        self.front += count as u32;
        if self.front as usize >= self.raw().len() {
            self.shift();
        }
    }

    #[inline]
    pub(crate) fn drop_back(&mut self, count: usize) {
        self.ids.truncate(self.ids.len() - count);
        if self.front > 0 {
            self.drop_front(0);
        }
    }

    fn shift(&mut self) {
        self.ids.drain(..mem::take(&mut self.front) as usize);
    }

    #[inline]
    pub(crate) fn suits(&self, brand: Brand) -> bool {
        self.is_empty() || self.brand == brand
    }

    /// Lets a test of a checker corrupt the handle.
    #[cfg(feature = "faults")]
    #[doc(hidden)]
    pub fn corrupt(&mut self) -> &mut Vec<u32> {
        self.shift();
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
        write!(f, "{} {:?}", K::POOL, self.raw())
    }
}
