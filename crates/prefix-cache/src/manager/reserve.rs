//! Takes memory for a sequence's next step.

use batchloom_pool_alloc::{
    Exhausted, PageCount, PerPool, PoolId, RowCount, Slabs, SlotCount, TokenCount,
};

use super::{KvManager, SequenceError};
use crate::{Order, Saved, SavedId, Sequence, pools::sure, states::save_points};

impl KvManager {
    /// What could be had of `pool` right now: its free ids and its evictable ones. Pools that
    /// share slabs limit each other too, which only [`can_supply`](Self::can_supply) knows.
    #[inline]
    pub fn obtainable(&self, pool: PoolId) -> u32 {
        self.pools.allocator(pool).unused().saturating_add(self.cache.totals().evictable[pool])
    }

    /// Whether `demand` could be met, evicting as needed.
    pub fn can_supply(&self, demand: PerPool) -> Result<(), Exhausted> {
        for pool in PoolId::ALL.into_iter().filter(|&pool| demand[pool] > 0) {
            let (wanted, available) = (demand[pool], self.obtainable(pool));
            if wanted > available {
                return Err(Exhausted { pool, wanted, available });
            }
        }
        let Some(slabs) = &self.pools.slabs else { return Ok(()) };
        let obtainable = u64::from(slabs.available()) + slabs.cost(self.cache.totals().evictable);
        match slabs.cost(demand).saturating_sub(obtainable) {
            0 => Ok(()),
            short => Err(short_of_slabs(slabs, demand, short)),
        }
    }

    /// What [`reserve`](Self::reserve) would have to take for `sequence` to reach `len` tokens.
    #[inline]
    pub fn demand(&self, sequence: &Sequence, len: TokenCount) -> PerPool {
        let mut demand = PerPool::default();
        if len > sequence.room {
            let pages = self.layout.page.pages_for(len).saturating_sub(sequence.pages()).0;
            demand[PoolId::Full] = pages;
            demand[PoolId::Window] = if self.layout.window.is_some() { pages } else { 0 };
        }
        if sequence.first_step.is_none() {
            demand[PoolId::State] = self.layout.states.is_some().into();
            demand[PoolId::Row] = self.has_rows.into();
        }
        demand
    }

    /// Gives `sequence` slots for its first `len` tokens, in every pool or in none, and evicts only
    /// the shortfall. The first reservation also takes its row and its state slot.
    ///
    /// Returns the orders that the worker must carry out in the step that computes these tokens.
    #[inline]
    pub fn reserve(
        &mut self,
        sequence: &mut Sequence,
        len: TokenCount,
    ) -> Result<&[Order], SequenceError> {
        self.check_owner(sequence)?;
        self.orders.clear();
        if len > sequence.room || sequence.first_step.is_none() {
            let demand = self.demand(sequence, len);
            self.make_room(demand)?;
            self.take(sequence, demand);
        }
        Ok(self.order(sequence, len))
    }

    /// What [`reserve_received`](Self::reserve_received) would have to take.
    pub fn demand_received(&self, sequence: &Sequence, len: TokenCount) -> PerPool {
        let mut demand = self.demand(sequence, len);
        demand[PoolId::Window] -= self.skipped_window(sequence, len).0;
        demand
    }

    /// Like [`reserve`](Self::reserve), for KV that another machine computes and sends: window
    /// pages are taken only for the last window. Read the [window view](Sequence::window_view) anew.
    pub fn reserve_received(
        &mut self,
        sequence: &mut Sequence,
        len: TokenCount,
    ) -> Result<&[Order], SequenceError> {
        self.check_owner(sequence)?;
        let demand = self.demand_received(sequence, len);
        self.make_room(demand)?;
        if self.skipped_window(sequence, len).0 > 0 {
            self.give_back_window(sequence);
        }
        self.take(sequence, demand);
        self.orders.clear();
        Ok(self.order(sequence, len))
    }

    /// The new pages, up to `len`, that lie before the last window at which a match could end.
    fn skipped_window(&self, sequence: &Sequence, len: TokenCount) -> PageCount {
        let Some(window) = self.layout.window_pages() else { return PageCount(0) };
        self.layout.hit_limit(len).saturating_sub(window).saturating_sub(sequence.pages())
    }

    #[inline]
    fn order(&mut self, sequence: &mut Sequence, len: TokenCount) -> &[Order] {
        if len > sequence.reserved {
            if self.layout.states.is_some() {
                // The first step, or the one that replaces it after a truncation.
                if !sequence.served && sequence.reserved == sequence.committed {
                    let cached = sequence.prefix.state.as_ref().map(SavedId::locked_by);
                    self.orders.push(cached.map_or(Order::Zero, Order::Restore));
                }
                self.order_saves(sequence, len);
            }
            sequence.reserved = len;
        }
        &self.orders
    }

    /// Sets heap memory aside so that `sequence` can grow to `len` tokens without allocating any.
    /// It takes no pages.
    pub fn expect_len(&self, sequence: &mut Sequence, len: TokenCount) {
        let pages = self.layout.page.pages_for(len).min(self.pools.full.total());
        let own = pages.saturating_sub(sequence.prefix.pages());
        sequence.own.full.make_room(own);
        if let Some(window) = self.layout.window_pages() {
            // A handle shifts out the pages that have slid out only once they are half of it.
            sequence.own.window.make_room(own.min(window + window + PageCount(4)));
        }
    }

    fn take(&mut self, sequence: &mut Sequence, demand: PerPool) {
        let (pools, own) = (&mut self.pools, &mut sequence.own);
        let full = own.full.len() + PageCount(demand[PoolId::Full]);
        let window = own.window.len() + PageCount(demand[PoolId::Window]);
        sure(pools.full.extend_to(&mut own.full, full));
        sure(pools.window.extend_to(&mut own.window, window));
        sure(pools.states.extend_to(&mut own.states, SlotCount(demand[PoolId::State])));
        sure(pools.rows.extend_to(&mut own.rows, RowCount(demand[PoolId::Row])));
        sequence.room = self.layout.page.tokens_in(sequence.pages());
        sequence.first_step.get_or_insert(self.deferred.next_step());
    }

    /// Evicts until `demand` is free, or refuses before evicting anything.
    fn make_room(&mut self, demand: PerPool) -> Result<(), Exhausted> {
        self.can_supply(demand)?;
        for pool in PoolId::ALL.into_iter().filter(|&pool| demand[pool] > 0) {
            let wanted = demand[pool];
            let short = wanted.saturating_sub(self.pools.allocator(pool).unused());
            if short > 0 {
                self.cache.evict(pool, short, &mut self.pools);
                // A cache whose counters have drifted frees less than they promised.
                let available = self.pools.allocator(pool).unused();
                if available < wanted {
                    return Err(Exhausted { pool, wanted, available });
                }
            }
        }
        self.free_slabs(demand)
    }

    /// Evicts from whichever pool keeps the most evictable bytes, until `demand` has its slabs.
    fn free_slabs(&mut self, demand: PerPool) -> Result<(), Exhausted> {
        let Some(slabs) = self.pools.slabs.clone() else { return Ok(()) };
        let missing = || slabs.cost(demand).saturating_sub(slabs.available().into());
        while let short @ 1.. = missing() {
            let pool = heaviest(&slabs, self.cache.totals().evictable);
            let count = short.div_ceil(slabs.weights()[pool].max(1).into());
            self.cache.evict(pool, count as u32, &mut self.pools);
            if missing() == short {
                return Err(short_of_slabs(&slabs, demand, short));
            }
        }
        Ok(())
    }

    /// A saved state only speeds later requests up, so one that finds no slot is skipped.
    fn order_saves(&mut self, sequence: &mut Sequence, len: TokenCount) {
        let (step, pool) = ((sequence.reserved, len), self.layout.saved_pool());
        for at in save_points(&self.layout, step, sequence.prompt, sequence.prefix.branch) {
            let wanted = sequence.inserts && self.cache.shares();
            if !wanted || self.make_room(PerPool::only(pool, 1)).is_err() {
                return;
            }
            let saved = match pool {
                PoolId::Checkpoint => Saved::Int8(sure(self.pools.checkpoints.alloc(SlotCount(1)))),
                _ => Saved::Exact(sure(self.pools.states.alloc(SlotCount(1)))),
            };
            self.orders.push(Order::Save { at: self.layout.page.tokens_in(at), to: saved.id() });
            sequence.saves.push((at, saved));
        }
    }
}

/// The pool whose `ids` take the most slabs.
fn heaviest(slabs: &Slabs, ids: PerPool) -> PoolId {
    let cost = |&pool: &PoolId| slabs.cost(PerPool::only(pool, ids[pool]));
    PoolId::ALL.into_iter().max_by_key(cost).unwrap_or(PoolId::Full)
}

/// A lack of `short` slabs, in the unit of the pool that wanted the most.
fn short_of_slabs(slabs: &Slabs, demand: PerPool, short: u64) -> Exhausted {
    let pool = heaviest(slabs, demand);
    let short = short.div_ceil(slabs.weights()[pool].max(1).into());
    let wanted = demand[pool];
    Exhausted { pool, wanted, available: u64::from(wanted).saturating_sub(short) as u32 }
}
