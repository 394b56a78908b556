//! Takes memory for a sequence's next step.

use batchloom_pool_alloc::{
    Exhausted, PageCount, PerPool, PoolId, RowCount, SlotCount, TokenCount,
};

use super::{KvManager, SequenceError};
use crate::{Order, Saved, SavedId, Sequence, pools::sure, states::save_points};

impl KvManager {
    /// What could be had of `pool` right now: its free ids and its evictable ones.
    #[inline]
    pub fn obtainable(&self, pool: PoolId) -> u32 {
        self.pools.allocator(pool).available().saturating_add(self.cache.totals().evictable[pool])
    }

    /// Whether `demand` could be met, evicting as needed.
    pub fn can_supply(&self, demand: PerPool) -> Result<(), Exhausted> {
        for pool in PoolId::ALL.into_iter().filter(|&pool| demand[pool] > 0) {
            let (wanted, available) = (demand[pool], self.obtainable(pool));
            if wanted > available {
                return Err(Exhausted { pool, wanted, available });
            }
        }
        Ok(())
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
            self.grow(sequence, len)?;
        }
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
        Ok(&self.orders)
    }

    /// Sets heap memory aside so that `sequence` can grow to `len` tokens without allocating any.
    /// It takes no pages.
    pub fn expect_len(&self, sequence: &mut Sequence, len: TokenCount) {
        let pages = self.layout.page.pages_for(len).min(self.pools.full.total());
        let own = pages.saturating_sub(sequence.prefix.pages());
        sequence.own.full.make_room(own);
        if let Some(window) = self.layout.window_pages() {
            sequence.own.window.make_room(own.min(window + PageCount(2)));
        }
    }

    fn grow(&mut self, sequence: &mut Sequence, len: TokenCount) -> Result<(), Exhausted> {
        let demand = self.demand(sequence, len);
        self.make_room(demand)?;
        let (pools, own) = (&mut self.pools, &mut sequence.own);
        let full = own.full.len() + PageCount(demand[PoolId::Full]);
        let window = own.window.len() + PageCount(demand[PoolId::Window]);
        sure(pools.full.extend_to(&mut own.full, full));
        sure(pools.window.extend_to(&mut own.window, window));
        sure(pools.states.extend_to(&mut own.states, SlotCount(demand[PoolId::State])));
        sure(pools.rows.extend_to(&mut own.rows, RowCount(demand[PoolId::Row])));
        sequence.room = self.layout.page.tokens_in(sequence.pages());
        sequence.first_step.get_or_insert(self.deferred.next_step());
        Ok(())
    }

    /// Evicts until `demand` is free, or refuses before evicting anything.
    fn make_room(&mut self, demand: PerPool) -> Result<(), Exhausted> {
        self.can_supply(demand)?;
        for pool in PoolId::ALL.into_iter().filter(|&pool| demand[pool] > 0) {
            let wanted = demand[pool];
            let short = wanted.saturating_sub(self.pools.allocator(pool).available());
            if short > 0 {
                self.cache.evict(pool, short, &mut self.pools);
                // A cache whose counters have drifted frees less than they promised.
                let available = self.pools.allocator(pool).available();
                if available < wanted {
                    return Err(Exhausted { pool, wanted, available });
                }
            }
        }
        Ok(())
    }

    /// A saved state only speeds later requests up, so one that finds no slot is skipped.
    fn order_saves(&mut self, sequence: &mut Sequence, len: TokenCount) {
        let (step, pool) = ((sequence.reserved, len), self.layout.saved_pool());
        for at in save_points(&self.layout, step, sequence.prompt, sequence.prefix.branch) {
            if !self.cache.shares() || self.make_room(PerPool::only(pool, 1)).is_err() {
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
