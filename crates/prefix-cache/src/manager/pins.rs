//! Keeps chosen prefixes cached until a deadline, within a share of each pool.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use batchloom_pool_alloc::{PageCount, PerPool, PoolId, TokenCount};
use hashbrown::HashMap;

use super::KvManager;
use crate::{Holder, Key, Listing, Namespace, Prefix};

const DEFAULT_PERCENT: u8 = 25;

/// Why a prefix was not pinned.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PinError {
    /// Not even its first page could be hit.
    #[error("nothing of the prefix is cached")]
    NotCached,
    /// Pins would hold too much of a pool.
    #[error("pins would hold {wanted} {pool}, but may hold {cap}")]
    OverCap {
        /// The first pool whose cap would be passed.
        pool: PoolId,
        /// What all pins would hold of it.
        wanted: u32,
        /// What they may hold.
        cap: u32,
    },
}

#[derive(Debug)]
struct Pin {
    until: Duration,
    /// Those of its first and last pages.
    namespaces: [Namespace; 2],
    prefix: Prefix,
}

#[derive(Debug)]
pub(super) struct Pins {
    percent: u8,
    by_id: BTreeMap<u64, Pin>,
    by_expiry: BTreeSet<(Duration, u64)>,
    /// How many pins cover each id, so that a prefix counts once however many tenants pin it.
    covers: HashMap<(PoolId, u32), u32>,
    held: PerPool,
}

impl Default for Pins {
    fn default() -> Self {
        Self {
            percent: DEFAULT_PERCENT,
            by_id: BTreeMap::new(),
            by_expiry: BTreeSet::new(),
            covers: HashMap::new(),
            held: PerPool::default(),
        }
    }
}

fn ids(prefix: &Prefix) -> impl Iterator<Item = (PoolId, u32)> {
    prefix.locks().flat_map(|lock| lock.ids.iter().map(|&id| (lock.pool, id)))
}

impl Pins {
    fn insert(&mut self, id: u64, pin: Pin) {
        for place in ids(&pin.prefix) {
            let covers = self.covers.entry(place).or_default();
            self.held[place.0] += u32::from(*covers == 0);
            *covers += 1;
        }
        self.by_expiry.insert((pin.until, id));
        self.by_id.insert(id, pin);
    }

    fn remove(&mut self, id: u64) -> Option<Pin> {
        let pin = self.by_id.remove(&id)?;
        self.by_expiry.remove(&(pin.until, id));
        for place in ids(&pin.prefix) {
            self.covers.entry(place).and_replace_entry_with(|_, covers| {
                self.held[place.0] -= u32::from(covers == 1);
                (covers > 1).then(|| covers - 1)
            });
        }
        Some(pin)
    }

    pub(super) fn list(&self, visit: &mut Listing<'_>) {
        for (&id, pin) in &self.by_id {
            pin.prefix.locks().for_each(|lock| visit(lock.pool, Holder::Pin(id), &lock.ids));
        }
    }
}

impl KvManager {
    /// Keeps the cached part of `key` from eviction, with the window and state that a hit there
    /// needs, and returns its length. It replaces any pin called `id`, unless it is refused.
    ///
    /// `until` is on the clock that [`expire_pins`](Self::expire_pins) is given.
    pub fn pin(&mut self, id: u64, key: Key<'_>, until: Duration) -> Result<TokenCount, PinError> {
        let pages = self.cache.probe(key, self.layout.page.whole_pages(TokenCount::of(key.tokens)));
        if pages.0 == 0 {
            return Err(PinError::NotCached);
        }
        let prefix = self.cache.lock(key, pages);
        let old = self.pins.remove(id);
        if let Err(refusal) = self.check_cap(&prefix) {
            self.unlock(prefix.into_locks());
            old.into_iter().for_each(|old| self.pins.insert(id, old));
            return Err(refusal);
        }
        old.into_iter().for_each(|old| self.unlock(old.prefix.into_locks()));
        let namespaces =
            [PageCount(1), pages].map(|end| key.namespace.at(self.layout.key_len(end)));
        self.pins.insert(id, Pin { until, namespaces, prefix });
        Ok(self.layout.page.tokens_in(pages))
    }

    fn check_cap(&self, prefix: &Prefix) -> Result<(), PinError> {
        let mut wanted = self.pins.held;
        ids(prefix)
            .filter(|it| !self.pins.covers.contains_key(it))
            .for_each(|it| wanted[it.0] += 1);
        let share = |total: u64| total * u64::from(self.pins.percent) / 100;
        for pool in PoolId::ALL {
            let mut cap = share(self.pools.allocator(pool).total().into());
            // Pools that share a budget could each be within their own cap, and over it together.
            if let Some(slabs) = self.pools.slabs.as_ref().filter(|it| it.weights()[pool] > 0) {
                let others = slabs.cost(wanted) - slabs.cost(PerPool::only(pool, wanted[pool]));
                let left = share(slabs.total().into()).saturating_sub(others);
                cap = cap.min(left / u64::from(slabs.weights()[pool]));
            }
            if u64::from(wanted[pool]) > cap {
                return Err(PinError::OverCap { pool, wanted: wanted[pool], cap: cap as u32 });
            }
        }
        Ok(())
    }

    /// Ends a pin, and says whether there was one. Its pages stay cached until they are evicted.
    pub fn unpin(&mut self, id: u64) -> bool {
        self.pins.remove(id).map(|pin| self.unlock(pin.prefix.into_locks())).is_some()
    }

    /// The id and the deadline of the pin that expires first. A scheduler whose next request cannot
    /// fit beside the pins can end them in this order.
    #[inline]
    pub fn next_pin(&self) -> Option<(u64, Duration)> {
        self.pins.by_expiry.first().map(|&(until, id)| (id, until))
    }

    /// Ends the pins whose deadline is `now` or earlier.
    #[inline]
    pub fn expire_pins(&mut self, now: Duration) {
        while let Some((id, _)) = self.next_pin().filter(|&(_, until)| until <= now) {
            self.unpin(id);
        }
    }

    /// What pins hold of each pool. An id under several pins counts once.
    pub fn pinned(&self) -> PerPool {
        self.pins.held
    }

    /// Sets the share of each pool that later pins may bring the total to. It starts at 25.
    pub fn set_pin_percent(&mut self, percent: u8) {
        self.pins.percent = percent.min(100);
    }

    pub(super) fn unpin_namespace(&mut self, namespace: Option<&Namespace>) {
        let namespace = namespace.map(Namespace::salted);
        let is_hit = |pin: &Pin| namespace.as_ref().is_none_or(|it| pin.namespaces.contains(it));
        let ended = self.pins.by_id.iter().filter(|(_, pin)| is_hit(pin)).map(|(&id, _)| id);
        for id in Vec::from_iter(ended) {
            self.unpin(id);
        }
    }
}
