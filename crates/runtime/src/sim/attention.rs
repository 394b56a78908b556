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

/// Extends `hash` by each token, and returns the last hash and the sum of them all.
#[inline(always)]
fn extend<'a, Slot>(
    hash: Hash,
    tokens: impl Iterator<Item = (&'a Token, Slot)>,
    store: impl Fn(Slot, Hash),
) -> (Hash, Hash) {
    tokens.fold((hash, 0), |(hash, sum), (&token, slot)| {
        let hash = chain::extend(hash, token);
        store(slot, hash);
        (hash, sum.wrapping_add(hash))
    })
}

fn extend_unstored(hash: Hash, tokens: &[Token]) -> (Hash, Hash) {
    extend(hash, tokens.iter().map(|token| (token, ())), |(), _| {})
}

/// One entry of a step, at work on its row.
pub(super) struct Attention<'a> {
    pub device: &'a mut Device,
    pub row: &'a mut Row,
    pub user: User,
    /// Entries of the window table before this have no page.
    pub window_from: usize,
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
        row.sums.extend(context.chunks(page).map(|tokens| {
            let sum;
            (row.newest, sum) = extend_unstored(row.newest, tokens);
            sum
        }));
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

    /// Verifies every page that the next position attends to.
    pub(super) fn verify_all(&mut self) -> Result<()> {
        for table in 0..self.device.tables.len() {
            for entry in first_page_read(self.device, table, self.row.len)..self.row.sums.len() {
                if self.has_page(table, entry) {
                    self.verify(table, entry)?;
                }
            }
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

    #[inline(always)]
    fn verify(&mut self, table: usize, entry: usize) -> Result<()> {
        let used = self.page().min(self.row.len - entry * self.page());
        let slots = self.device.slots(self.user, table, entry, 0..used)?;
        if slots.iter().fold(0, |sum: Hash, &hash| sum.wrapping_add(hash)) == self.row.sums[entry] {
            return Ok(());
        }
        Err(self.device.stale(self.user, table, entry))
    }

    /// The hash that `entry` goes on from. Every pool that has it must agree.
    #[inline(always)]
    pub(super) fn read_newest(&mut self, entry: &Entry, orders: &[Order]) -> Result<Hash> {
        let (request, position) = (entry.request, entry.start);
        if (self.row.request, self.row.len) != (Some(request), position.as_usize()) {
            return Err(SimError::OutOfStep { request, position });
        }
        let mut hash = self.row.newest;
        if let Some(last) = self.row.len.checked_sub(1) {
            let (column, offset) = (last / self.page(), last % self.page());
            for table in 0..self.device.tables.len() {
                if self.has_page(table, column) {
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

    /// Computes `tokens` at the end of the row, and carries out the saves that they reach.
    #[inline(always)]
    pub(super) fn compute(&mut self, mut tokens: &[Token], orders: &[Order]) -> Result<Hash> {
        for order in orders {
            if let Order::Save { at, to } = *order
                && let Some(len @ 1..) = at.as_usize().checked_sub(self.row.len)
                && let Some((before, after)) = tokens.split_at_checked(len)
            {
                self.append(before)?;
                self.device.store(self.user, to, self.row.newest)?;
                tokens = after;
            }
        }
        self.append(tokens)?;
        Ok(self.row.newest)
    }

    /// Leaves the KV of `count` rejected drafts behind the end of the row.
    pub(super) fn compute_rejected(&mut self, count: usize, orders: &[Order]) -> Result<()> {
        let Row { len, newest, ref sums, .. } = *self.row;
        let (pages, last) = (sums.len() - 1, sums[sums.len() - 1]);
        (0..count).try_for_each(|_| self.compute(&[Token::MAX], orders).map(drop))?;
        (self.row.len, self.row.newest, self.row.sums[pages]) = (len, newest, last);
        self.row.sums.truncate(pages + 1);
        Ok(())
    }

    #[inline(always)]
    fn append(&mut self, mut tokens: &[Token]) -> Result<()> {
        for (column, offsets) in by_page(self.row.len..self.row.len + tokens.len(), self.page()) {
            let piece;
            (piece, tokens) = tokens.split_at(offsets.len());
            let mut written = None;
            for table in 0..self.device.tables.len() {
                if self.has_page(table, column) {
                    let slots = self.device.slots(self.user, table, column, offsets.clone())?;
                    written =
                        Some(extend(self.row.newest, piece.iter().zip(slots), |slot, hash| {
                            *slot = hash
                        }));
                }
            }
            let (newest, added) =
                written.unwrap_or_else(|| extend_unstored(self.row.newest, piece));
            (self.row.len, self.row.newest) = (self.row.len + piece.len(), newest);
            match self.row.sums.get_mut(column) {
                Some(sum) => *sum = sum.wrapping_add(added),
                None => self.row.sums.push(added),
            }
        }
        Ok(())
    }

    #[inline]
    fn has_page(&self, table: usize, column: usize) -> bool {
        column >= self.window_from || self.device.tables[table].pool == PoolId::Full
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
