//! The wrapper that mints handles from an allocator's ids and takes them back.

use std::{
    marker::PhantomData,
    sync::atomic::{AtomicU32, Ordering},
};

use bytemuck::cast;

use crate::{
    Allocator, Foreign, FreeList, Held, Kind, PoolId,
    held::{Brand, index},
};

/// A pool had too little to give. Nothing was taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("wanted {wanted} {pool}, but only {available} are available")]
pub struct Exhausted {
    /// The pool that fell short.
    pub pool: PoolId,
    /// How many ids were asked for.
    pub wanted: u32,
    /// How many could have been had.
    pub available: u32,
}

/// Why a handle could not grow. Nothing was changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum AllocError {
    /// The pool is too full.
    #[error(transparent)]
    Exhausted(#[from] Exhausted),
    /// The handle came from another pool.
    #[error("these {0} belong to another pool")]
    Foreign(PoolId),
}

/// A pool of one [`Kind`] of id.
#[derive(Debug)]
pub struct Pool<K> {
    allocator: Box<dyn Allocator>,
    brand: Brand,
    kind: PhantomData<K>,
}

impl<K: Kind> Pool<K> {
    /// A pool of the ids `1..=total`, on a [`FreeList`].
    pub fn new(total: K::Count) -> Self {
        Self::with_allocator(Box::new(FreeList::new(cast(total))))
    }

    /// A pool on the caller's allocator.
    pub fn with_allocator(allocator: Box<dyn Allocator>) -> Self {
        // Brands are only compared for equality, so the counter cannot make ranks diverge.
        static BRANDS: AtomicU32 = AtomicU32::new(1);
        Self { allocator, brand: BRANDS.fetch_add(1, Ordering::Relaxed), kind: PhantomData }
    }

    /// The size of the pool, without the reserved id 0.
    pub fn total(&self) -> K::Count {
        cast(self.allocator.total())
    }

    /// How many ids could be taken now.
    pub fn available(&self) -> K::Count {
        cast(self.allocator.available())
    }

    /// The allocator, which can list its free ids for an audit.
    pub fn allocator(&self) -> &dyn Allocator {
        &*self.allocator
    }

    /// A number that no other pool in this process has.
    #[inline]
    pub fn identity(&self) -> u64 {
        self.brand.into()
    }

    /// Takes `count` ids, or none.
    pub fn alloc(&mut self, count: K::Count) -> Result<Held<K>, Exhausted> {
        let mut held = Held::new();
        self.take(cast(count), &mut held).map(|()| held)
    }

    /// Grows `held` to `total` ids, if it has fewer. This serves prefill and decode alike.
    pub fn extend_to(&mut self, held: &mut Held<K>, total: K::Count) -> Result<(), AllocError> {
        if !held.suits(self.brand) {
            return Err(AllocError::Foreign(K::POOL));
        }
        Ok(self.take(index::<K>(total).saturating_sub(held.raw().len()) as u32, held)?)
    }

    fn take(&mut self, wanted: u32, into: &mut Held<K>) -> Result<(), Exhausted> {
        if wanted == 0 {
            return Ok(());
        }
        let available = self.allocator.available();
        if wanted > available {
            return Err(Exhausted { pool: K::POOL, wanted, available });
        }
        into.brand = self.brand;
        self.allocator.allocate(wanted, &mut into.ids);
        Ok(())
    }

    /// Returns every id of `held` to the pool.
    #[inline]
    pub fn free(&mut self, mut held: Held<K>) -> Result<(), Foreign<K>> {
        self.truncate(&mut held, cast(0u32)).map_err(|_| Foreign(held))
    }

    /// Returns all but the first `keep` ids of `held` to the pool.
    #[inline]
    pub fn truncate(&mut self, held: &mut Held<K>, keep: K::Count) -> Result<(), AllocError> {
        let keep = index::<K>(keep);
        if !held.suits(self.brand) {
            return Err(AllocError::Foreign(K::POOL));
        }
        if keep < held.raw().len() {
            self.allocator.free(&held.raw()[keep..]);
            held.drop_back(held.raw().len() - keep);
        }
        Ok(())
    }

    /// Returns the first `count` ids of `held`, or all if it has fewer, to the pool.
    pub fn free_front(&mut self, held: &mut Held<K>, count: K::Count) -> Result<(), AllocError> {
        if !held.suits(self.brand) {
            return Err(AllocError::Foreign(K::POOL));
        }
        let count = index::<K>(count).min(held.raw().len());
        self.allocator.free(&held.raw()[..count]);
        held.drop_front(count);
        Ok(())
    }

    /// Lets a test of a checker corrupt the pool.
    #[cfg(feature = "faults")]
    #[doc(hidden)]
    pub fn corrupt(&mut self) -> &mut dyn Allocator {
        &mut *self.allocator
    }
}
