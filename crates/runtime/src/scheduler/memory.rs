//! The sequence API, with the records that must follow each of its calls: the worker's table
//! updates, the slab bindings, the captured rows and each id's last owner.

use batchloom_capturer::Capturer;
use batchloom_pool_alloc::{PageCount, PoolId, TokenCount};
use batchloom_prefix_cache::{Key, KvManager, Order, SavedId, Sequence, SequenceError, View};

use crate::batch::Changes;

#[derive(Debug)]
pub(super) struct Memory {
    pub kv: KvManager,
    pub capturer: Option<Capturer>,
    /// What the next batch must tell the worker.
    pub changes: Changes,
    /// For each pool and id, one more than the request that took it last, so that 0 is nobody.
    takers: [Vec<u64>; PoolId::ALL.len()],
    pub swapped_pages: u64,
}

impl Memory {
    pub(super) fn new(kv: KvManager, capturer: Option<Capturer>) -> Self {
        Self { kv, capturer, changes: Changes::default(), takers: <_>::default(), swapped_pages: 0 }
    }

    pub(super) fn last_taker(&self, pool: PoolId, id: u32) -> Option<u64> {
        self.takers[pool as usize].get(id as usize)?.checked_sub(1)
    }

    /// Reserves up to `len` for a step, or with `received` for a transfer, and appends the orders.
    #[inline]
    pub(super) fn reserve(
        &mut self,
        sequence: &mut Sequence,
        len: TokenCount,
        received: bool,
        orders: &mut Vec<Order>,
    ) -> Result<(), SequenceError> {
        let (pages, had_row) = (sequence.pages(), sequence.row().is_some());
        let new_orders = match received {
            true => self.kv.reserve_received(sequence, len)?,
            false => self.kv.reserve(sequence, len)?,
        };
        if sequence.pages() != pages || !had_row || !new_orders.is_empty() {
            let first = orders.len();
            orders.extend_from_slice(new_orders);
            self.record(sequence, pages, had_row, &orders[first..]);
        }
        Ok(())
    }

    fn record(&mut self, sequence: &Sequence, pages: PageCount, had_row: bool, orders: &[Order]) {
        let (request, fresh) = (sequence.id(), (sequence.pages() - pages).as_usize());
        for (pool, view) in
            [(PoolId::Full, sequence.view()), (PoolId::Window, sequence.window_view())]
        {
            let taken = &view.private[view.private.len().saturating_sub(fresh)..];
            self.note_taken(pool, bytemuck::cast_slice(taken), request);
            if had_row {
                let first = view.end() - PageCount(taken.len() as u32);
                self.write(pool, sequence, View { first, shared: &[], private: taken });
            } else {
                self.write(pool, sequence, view);
            }
        }
        if !had_row {
            self.note_taken(PoolId::Row, sequence.row().map(|row| row.0).as_slice(), request);
            self.note_taken(PoolId::State, sequence.state().map(|slot| slot.0).as_slice(), request);
        }
        for order in orders {
            match *order {
                Order::Save { to: SavedId::Exact(slot), .. } => {
                    self.note_taken(PoolId::State, &[slot.0], request);
                }
                Order::Save { to: SavedId::Int8(slot), .. } => {
                    self.note_taken(PoolId::Checkpoint, &[slot.0], request);
                }
                Order::Zero | Order::Restore(_) => {}
            }
        }
    }

    fn note_taken(&mut self, pool: PoolId, ids: &[u32], request: u64) {
        let takers = &mut self.takers[pool as usize];
        for &id in ids {
            if takers.len() <= id as usize {
                // A faulty allocator's id may be anything, and is the audit's to report.
                if id > self.kv.pools().allocator(pool).total() {
                    continue;
                }
                takers.resize(id as usize + 1, 0);
            }
            takers[id as usize] = request.wrapping_add(1);
        }
        if let (PoolId::Full, Some(capturer)) = (pool, &mut self.capturer) {
            capturer.forget(ids.iter().copied());
        }
        if let Some(slabs) = self.kv.pools().slabs.as_ref().filter(|it| it.weights()[pool] > 0) {
            let Changes { bindings, slabs: backing, .. } = &mut self.changes;
            for &id in ids {
                let first = backing.len();
                slabs.append_backing(pool, &[id], backing);
                bindings.push((pool, id, first..backing.len()));
            }
        }
    }

    fn write(&mut self, pool: PoolId, sequence: &Sequence, view: View<'_>) {
        let Some(row) = sequence.row() else { return };
        self.changes.write(pool, row, view.first, view.shared);
        self.changes.write(
            pool,
            row,
            view.first + PageCount(view.shared.len() as u32),
            view.private,
        );
    }

    /// Offers the first `len` tokens to the cache, for a sequence that goes on using its row.
    pub(super) fn commit(
        &mut self,
        sequence: &mut Sequence,
        key: Key<'_>,
        len: TokenCount,
    ) -> Result<(), SequenceError> {
        let swaps = self.kv.commit(sequence, key, len)?;
        self.swapped_pages += swaps.len() as u64;
        if let Some(first) = swaps.first().map(|swap| swap.entry) {
            let shared = &sequence.view().shared[first.as_usize()..][..swaps.len()];
            self.write(PoolId::Full, sequence, View { first, shared, private: &[] });
        }
        self.write(PoolId::Window, sequence, sequence.window_view());
        Ok(())
    }

    /// Caches what `sequence` has computed, and ends it.
    pub(super) fn retire(
        &mut self,
        mut sequence: Sequence,
        key: Key<'_>,
    ) -> Result<(), SequenceError> {
        let len = sequence.committed();
        let committed = self.kv.commit(&mut sequence, key, len).map(drop);
        self.release(sequence);
        committed
    }

    pub(super) fn release(&mut self, sequence: Sequence) {
        self.kv.release(sequence).expect("the scheduler has one manager");
    }
}
