//! The simulated device's memory, which is reached only through its page tables.

use std::ops::Range;

use batchloom_pool_alloc::{PoolId, RowId, TokenCount};
use batchloom_prefix_cache::{SavedId, Token};

use super::{SimError, chain::Hash};
use crate::{Batch, Dimensions, PageTable, RequestId, SlabMap, int8};

type Result<T> = std::result::Result<T, SimError>;

/// Who is reading or writing.
#[derive(Debug, Clone, Copy)]
pub(super) struct User {
    pub request: RequestId,
    pub row: RowId,
}

/// A hash as seven-bit limbs beside a limb of 127, which makes the scale 1 and so loses nothing.
type Checkpoint = (f32, [i8; 6]);

#[derive(Debug)]
pub(super) struct Device {
    pub dimensions: Dimensions,
    /// The tables of the pools that have memory: the full one, the window one, or both.
    pub tables: Vec<PageTable>,
    page: usize,
    words: Vec<Hash>,
    /// Where each pool starts in `words`, unless slabs back it.
    starts: [usize; 3],
    slabs: [SlabMap; 3],
    checkpoints: Vec<Checkpoint>,
    /// A draft model's KV for each full slot: the token that follows.
    drafts: Vec<Token>,
}

fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    let too_large = |()| SimError::TooLarge((len as u64 * size_of::<T>() as u64) >> 20);
    bytemuck::try_zeroed_vec(len).map_err(too_large)
}

impl Device {
    pub(super) fn new(dimensions: &Dimensions) -> Result<Self> {
        let page = dimensions.layout.page.get() as usize;
        let ids = |pool| dimensions.pools[pool] as usize + 1;
        let starts =
            [0, ids(PoolId::Full) * page, (ids(PoolId::Full) + ids(PoolId::Window)) * page];
        let words = match dimensions.slabs {
            0 => starts[2] + ids(PoolId::State),
            slabs => (slabs as usize + 1) * page,
        };
        let mut tables = Vec::new();
        tables.extend(dimensions.full_layers.then(|| PageTable::full(dimensions)));
        tables.extend(dimensions.layout.window.map(|_| PageTable::window(dimensions)));
        let has_drafts = dimensions.layout.bigram && dimensions.full_layers;
        Ok(Self {
            dimensions: *dimensions,
            tables,
            page,
            words: zeroed(words)?,
            starts,
            slabs: [PoolId::Full, PoolId::Window, PoolId::State]
                .map(|pool| SlabMap::new(dimensions, pool)),
            checkpoints: zeroed(ids(PoolId::Checkpoint))?,
            drafts: zeroed(if has_drafts { starts[1] } else { 0 })?,
        })
    }

    pub(super) fn apply(&mut self, batch: &Batch) {
        self.tables.iter_mut().for_each(|table| table.apply(batch));
        self.slabs.iter_mut().for_each(|slabs| slabs.apply(batch));
    }

    /// Where the `part`-th slab of an id begins in `words`, or without slabs, the id itself.
    #[inline]
    fn locate(&self, user: User, pool: PoolId, id: u32, part: u32) -> Result<usize> {
        let start = match self.dimensions.slab_weights[pool] {
            _ if id == 0 || id > self.dimensions.pools[pool] => None,
            0 if pool == PoolId::State => Some(self.starts[2] + id as usize),
            0 => Some(self.starts[pool as usize] + id as usize * self.page),
            _ => {
                let slab = self.slabs[pool as usize].slab(id, part);
                (1..=self.dimensions.slabs).contains(&slab).then_some(slab as usize * self.page)
            }
        };
        start.ok_or(SimError::NoMemory { request: user.request, pool, id })
    }

    #[inline]
    pub(super) fn page_id(&self, user: User, table: usize, entry: usize) -> u32 {
        self.tables[table].row(user.row).get(entry).map_or(0, |page| page.0)
    }

    /// The slots at `offsets` of the page in `entry` of the user's row.
    #[inline(always)]
    pub(super) fn slots(
        &mut self,
        user: User,
        table: usize,
        entry: usize,
        offsets: Range<usize>,
    ) -> Result<&mut [Hash]> {
        let start =
            self.locate(user, self.tables[table].pool, self.page_id(user, table, entry), 0)?;
        Ok(&mut self.words[start + offsets.start..start + offsets.end])
    }

    #[cold]
    pub(super) fn stale(&self, user: User, table: usize, entry: usize) -> SimError {
        let (pool, id) = (self.tables[table].pool, self.page_id(user, table, entry));
        SimError::Stale {
            request: user.request,
            pool,
            id,
            position: TokenCount((entry * self.page) as u32),
        }
    }

    /// The draft model's slots, like [`slots`](Self::slots). There are none without such a model.
    pub(super) fn draft_slots(
        &mut self,
        user: User,
        entry: usize,
        offsets: Range<usize>,
    ) -> &mut [Token] {
        let start = self.page_id(user, 0, entry) as usize * self.page;
        self.drafts.get_mut(start + offsets.start..start + offsets.end).unwrap_or_default()
    }

    /// A state spans all its slabs, so one that another id has overwritten reads as garbage.
    pub(super) fn load(&self, user: User, from: SavedId) -> Result<Hash> {
        match from {
            SavedId::Exact(slot) => {
                let first = self.words[self.locate(user, PoolId::State, slot.0, 0)?];
                (1..self.dimensions.slab_weights[PoolId::State]).try_fold(first, |hash, part| {
                    let word = self.words[self.locate(user, PoolId::State, slot.0, part)?];
                    Ok(if word == first { hash } else { !first })
                })
            }
            SavedId::Int8(slot) => {
                let (scale, limbs) = self.checkpoints[self.checkpoint(user, slot.0)?];
                let limbs =
                    limbs[..5].iter().rev().map(|&limb| int8::dequantise(limb, scale) as u32);
                Ok(limbs.fold(0, |hash, limb| hash << 7 | limb))
            }
        }
    }

    pub(super) fn store(&mut self, user: User, to: SavedId, hash: Hash) -> Result<()> {
        match to {
            SavedId::Exact(slot) => {
                for part in 0..self.dimensions.slab_weights[PoolId::State].max(1) {
                    let at = self.locate(user, PoolId::State, slot.0, part)?;
                    self.words[at] = hash;
                }
            }
            SavedId::Int8(slot) => {
                let limbs: [f32; 6] = std::array::from_fn(|at| {
                    if at < 5 { (hash >> (7 * at) & 127) as f32 } else { 127.0 }
                });
                let (at, scale) = (self.checkpoint(user, slot.0)?, int8::scale(&limbs));
                self.checkpoints[at] = (scale, limbs.map(|limb| int8::quantise(limb, scale)));
            }
        }
        Ok(())
    }

    fn checkpoint(&self, user: User, id: u32) -> Result<usize> {
        let exists = (1..self.checkpoints.len()).contains(&(id as usize));
        exists.then_some(id as usize).ok_or(SimError::NoMemory {
            request: user.request,
            pool: PoolId::Checkpoint,
            id,
        })
    }
}
