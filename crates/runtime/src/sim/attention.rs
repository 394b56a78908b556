//! One request's reads and writes of the simulated memory, and the checks on what it reads.

use std::ops::Range;

use batchloom_pool_alloc::PoolId;
use batchloom_prefix_cache::{Order, SavedId, Token};

use super::{
    SimError,
    chain::{self, Hash},
    device::{Device, User},
};
use crate::{Entry, RequestId};

type Result<T> = std::result::Result<T, SimError>;

/// What a row's pages should hold, kept apart from them.
#[derive(Debug, Default)]
pub(super) struct Row {
    request: Option<RequestId>,
    len: usize,
    newest: Hash,
    /// The sum of each page's hashes.
    sums: Vec<Hash>,
    /// The page that was verified last.
    turn: usize,
    pub first_token: Token,
    pub last_sampled: Token,
}

/// The first entry of a table that a step from `start` reads.
pub(super) fn first_page_read(device: &Device, table: usize, start: usize) -> usize {
    let layout = &device.dimensions.layout;
    let window = layout.window.filter(|_| device.tables[table].pool == PoolId::Window);
    window.map_or(0, |span| {
        (start + 1).saturating_sub(span.get() as usize) / layout.page.get() as usize
    })
}

/// Cuts `positions` at page boundaries, into entries and the offsets inside them.
#[inline]
fn by_page(positions: Range<usize>, page: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    let (mut entry, mut offset, mut left) =
        (positions.start / page, positions.start % page, positions.len());
    std::iter::from_fn(move || {
        let len = left.min(page - offset);
        let piece = (len > 0).then_some((entry, offset..offset + len));
        (entry, offset, left) = (entry + 1, 0, left - len);
        piece
    })
}

fn sum(hashes: &[Hash]) -> Hash {
    hashes.iter().fold(0, |sum, &hash| sum.wrapping_add(hash))
}

/// One entry of a step, at work on its row.
pub(super) struct Attention<'a> {
    pub device: &'a mut Device,
    pub row: &'a mut Row,
    pub user: User,
}

impl Attention<'_> {
    #[inline]
    fn page(&self) -> usize {
        self.device.dimensions.layout.page.get() as usize
    }

    /// Gives the row to a request whose `context` is said to be computed, and verifies that.
    pub(super) fn admit(&mut self, context: &[Token], next: Token) -> Result<()> {
        let (page, row) = (self.page(), &mut *self.row);
        (row.request, row.len, row.newest) = (Some(self.user.request), context.len(), 0);
        row.first_token = context.first().copied().unwrap_or(next);
        row.sums.clear();
        let mut hash = 0;
        row.sums.extend(context.chunks(page).map(|tokens| {
            tokens.iter().fold(0, |sum: Hash, &token| {
                hash = chain::extend(hash, token);
                sum.wrapping_add(hash)
            })
        }));
        row.newest = hash;
        if self.device.dimensions.layout.bigram {
            let mut following = context.iter().skip(1).chain([&next]);
            for (entry, offsets) in by_page(0..context.len(), page) {
                let slots = self.device.draft_slots(self.user, entry, offsets);
                if !slots.iter().zip(&mut following).all(|(slot, token)| slot == token) {
                    return Err(self.device.stale(self.user, 0, entry));
                }
            }
        }
        Ok(())
    }

    /// Verifies every page that the next position attends to, from entry `window_from` of a window.
    pub(super) fn verify_all(&mut self, window_from: usize) -> Result<()> {
        for table in 0..self.device.tables.len() {
            let mut first = first_page_read(self.device, table, self.row.len);
            if self.device.tables[table].pool == PoolId::Window {
                first = first.max(window_from);
            }
            (first..self.row.sums.len()).try_for_each(|entry| self.verify(table, entry))?;
        }
        Ok(())
    }

    /// Verifies the next page in turn.
    #[inline]
    pub(super) fn verify_one(&mut self) -> Result<()> {
        let pages = self.row.sums.len();
        self.row.turn = if self.row.turn + 1 < pages { self.row.turn + 1 } else { 0 };
        for table in 0..self.device.tables.len() {
            match first_page_read(self.device, table, self.row.len) {
                first if first >= pages => {}
                0 => self.verify(table, self.row.turn)?,
                first => self.verify(table, first + self.row.turn % (pages - first))?,
            }
        }
        Ok(())
    }

    #[inline]
    fn verify(&mut self, table: usize, entry: usize) -> Result<()> {
        let used = self.page().min(self.row.len - entry * self.page());
        if sum(self.device.slots(self.user, table, entry, 0..used)?) == self.row.sums[entry] {
            return Ok(());
        }
        Err(self.device.stale(self.user, table, entry))
    }

    /// The hash that `entry` goes on from. Every pool that has it must agree.
    #[inline]
    pub(super) fn read_newest(
        &mut self,
        entry: &Entry,
        orders: &[Order],
        window_from: usize,
    ) -> Result<Hash> {
        let (request, position) = (entry.request, entry.start);
        if (self.row.request, self.row.len) != (Some(request), position.as_usize()) {
            return Err(SimError::OutOfStep { request, position });
        }
        let mut hash = self.row.newest;
        if let Some(last) = self.row.len.checked_sub(1) {
            let (column, offset) = (last / self.page(), last % self.page());
            for table in 0..self.device.tables.len() {
                if column >= window_from || self.device.tables[table].pool == PoolId::Full {
                    hash = self.device.slots(self.user, table, column, offset..offset + 1)?[0];
                    if hash != self.row.newest {
                        return Err(self.device.stale(self.user, table, column));
                    }
                }
            }
        }
        if let Some(slot) = entry.state {
            let (state, from) = match orders.first() {
                Some(Order::Zero) => (0, SavedId::Exact(slot)),
                Some(&Order::Restore(from)) => (self.device.load(self.user, from)?, from),
                _ => (self.device.load(self.user, SavedId::Exact(slot))?, SavedId::Exact(slot)),
            };
            if state != hash {
                let (pool, id) = match from {
                    SavedId::Exact(slot) => (PoolId::State, slot.0),
                    SavedId::Int8(slot) => (PoolId::Checkpoint, slot.0),
                };
                return Err(SimError::Stale { request, pool, id, position });
            }
        }
        Ok(hash)
    }

    /// Writes the entry's `hashes`, of which the first `valid` count, and carries out its saves.
    #[inline]
    pub(super) fn write(
        &mut self,
        entry: &Entry,
        orders: &[Order],
        hashes: &[Hash],
        valid: usize,
        window_from: usize,
    ) -> Result<()> {
        let (start, mut done) = (entry.start.as_usize(), 0);
        for (column, offsets) in by_page(start..start + hashes.len(), self.page()) {
            let piece = &hashes[done..done + offsets.len()];
            for table in 0..self.device.tables.len() {
                if column >= window_from || self.device.tables[table].pool == PoolId::Full {
                    match (self.device.slots(self.user, table, column, offsets.clone())?, piece) {
                        ([slot], &[hash]) => *slot = hash,
                        (slots, _) => slots.copy_from_slice(piece),
                    }
                }
            }
            if done < valid {
                let added = sum(&piece[..piece.len().min(valid - done)]);
                match self.row.sums.get_mut(column) {
                    Some(sum) => *sum = sum.wrapping_add(added),
                    None => self.row.sums.push(added),
                }
            }
            done += piece.len();
        }
        (self.row.len, self.row.newest) = (start + valid, hashes[valid - 1]);
        if let Some(slot) = entry.state {
            self.device.store(self.user, SavedId::Exact(slot), self.row.newest)?;
        }
        for order in orders {
            if let Order::Save { at, to } = *order {
                let hash = at.as_usize().checked_sub(start + 1).and_then(|at| hashes.get(at));
                let unreached = SimError::OutOfStep { request: entry.request, position: at };
                self.device.store(self.user, to, *hash.ok_or(unreached)?)?;
            }
        }
        Ok(())
    }

    /// Writes the draft model's KV from `start`: for each position, the token that follows it.
    pub(super) fn write_drafts(
        &mut self,
        positions: Range<usize>,
        mut following: impl Iterator<Item = Token>,
    ) {
        for (entry, offsets) in by_page(positions, self.page()) {
            let slots = self.device.draft_slots(self.user, entry, offsets);
            slots.iter_mut().for_each(|slot| *slot = following.next().unwrap_or(Token::MAX));
        }
    }
}
