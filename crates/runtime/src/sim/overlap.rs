//! Finds a step that writes what an earlier step, still in flight, uses for another row.

use std::collections::{HashMap, VecDeque};

use batchloom_pool_alloc::{PoolId, RowId};
use batchloom_prefix_cache::{Order, SavedId};

use super::{
    SimError,
    attention::first_page_read,
    device::{Device, User},
};
use crate::Batch;

/// The ids that each step in flight uses, with the rows that use them.
#[derive(Debug, Default)]
pub(super) struct InFlight(VecDeque<HashMap<(PoolId, u32), RowId>>);

impl InFlight {
    pub(super) fn launch(&mut self, device: &Device, batch: &Batch) -> Result<(), SimError> {
        let page = device.dimensions.layout.page;
        let mut used = HashMap::new();
        for entry in batch.entries() {
            let user = User { request: entry.request, row: entry.row };
            let mut touch = |pool, id, writes: bool| {
                used.insert((pool, id), entry.row);
                let is_taken = |step: &HashMap<_, _>| {
                    step.get(&(pool, id)).is_some_and(|&row| row != entry.row)
                };
                match writes && self.0.iter().any(is_taken) {
                    true => Err(SimError::Reused { request: entry.request, pool, id }),
                    false => Ok(()),
                }
            };
            for (at, table) in device.tables.iter().enumerate() {
                let first = first_page_read(device, at, entry.start.as_usize());
                for column in first..page.pages_for(entry.end()).as_usize() {
                    let writes = column >= page.whole_pages(entry.start).as_usize();
                    touch(table.pool, device.page_id(user, at, column), writes)?;
                }
            }
            let saved = batch.orders(entry).iter().filter_map(|order| match *order {
                Order::Zero => None,
                Order::Restore(from) => Some((from, false)),
                Order::Save { to, .. } => Some((to, true)),
            });
            for (state, writes) in saved.chain(entry.state.map(|slot| (SavedId::Exact(slot), true)))
            {
                match state {
                    SavedId::Exact(slot) => touch(PoolId::State, slot.0, writes)?,
                    SavedId::Int8(slot) => touch(PoolId::Checkpoint, slot.0, writes)?,
                }
            }
        }
        self.0.push_back(used);
        Ok(())
    }

    pub(super) fn complete(&mut self) {
        self.0.pop_front();
    }
}
