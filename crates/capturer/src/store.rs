//! A pool of narrowed rows, and the map from KV slots to them.
//!
//! A step is staged in rows of the same pool that no slot points to yet, so committing long rows
//! moves no values. The pool may have fewer rows than there are slots; it then drops
//! the least used.

use std::{fmt, ops::Range};

use crate::buffer::Buffer;

/// Stands for a slot without a row, and for padding.
pub(crate) const NO_ROW: u32 = 0;
pub(crate) const FIRST_ROW: u32 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Free or staged, so not to be dropped.
    Unmapped,
    /// Written or read since the clock hand last passed.
    Used,
    Idle,
}

pub(crate) struct Store {
    bytes: Buffer,
    row_bytes: usize,
    row_of_slot: Vec<u32>,
    slot_of_row: Vec<u32>,
    states: Vec<State>,
    free: Vec<u32>,
    hand: usize,
}

impl Store {
    pub(crate) fn index_bytes(slots: u32, rows: u64) -> u64 {
        rows.saturating_mul(9).saturating_add(4 * u64::from(slots))
    }

    pub(crate) fn new(slots: u32, rows: u32, row_bytes: usize) -> Option<Self> {
        let numbers = rows as usize + 1;
        Some(Self {
            bytes: Buffer::zeroed(numbers.checked_mul(row_bytes)?)?,
            row_bytes,
            row_of_slot: collect(std::iter::repeat_n(NO_ROW, slots as usize))?,
            slot_of_row: collect(std::iter::repeat_n(0, numbers))?,
            states: collect(std::iter::repeat_n(State::Unmapped, numbers))?,
            free: collect((0..rows).rev().map(|row| row + FIRST_ROW))?,
            hand: 0,
        })
    }

    /// An unmapped row. Callers stage fewer rows than the pool has, so the search ends.
    pub(crate) fn take(&mut self) -> u32 {
        loop {
            if let Some(row) = self.free.pop() {
                return row;
            }
            self.hand = (self.hand + 1) % self.states.len();
            match self.states[self.hand] {
                State::Unmapped => {}
                State::Used => self.states[self.hand] = State::Idle,
                State::Idle => self.unmap(self.slot_of_row[self.hand] as usize),
            }
        }
    }

    pub(crate) fn give_back(&mut self, row: u32) {
        if row != NO_ROW {
            self.states[row as usize] = State::Unmapped;
            self.free.push(row);
        }
    }

    /// Makes a row from [`Store::take`] the slot's.
    pub(crate) fn map(&mut self, slot: u32, row: u32) {
        self.unmap(slot as usize);
        self.row_of_slot[slot as usize] = row;
        self.slot_of_row[row as usize] = slot;
        self.states[row as usize] = State::Used;
    }

    /// A slot outside the store has no row to lose.
    pub(crate) fn unmap(&mut self, slot: usize) {
        let row = self.row_of_slot.get_mut(slot).map_or(NO_ROW, std::mem::take);
        self.give_back(row);
    }

    pub(crate) fn lookup(&self, slot: usize) -> Option<u32> {
        self.row_of_slot.get(slot).copied().filter(|&row| row != NO_ROW)
    }

    /// The slot's row, which is now less likely to be dropped.
    pub(crate) fn read(&mut self, slot: usize) -> Option<&[u8]> {
        let row = self.lookup(slot)?;
        self.states[row as usize] = State::Used;
        Some(self.row(row))
    }

    pub(crate) fn row(&self, row: u32) -> &[u8] {
        &self.bytes[self.span(row)]
    }

    pub(crate) fn rows_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }

    fn span(&self, row: u32) -> Range<usize> {
        row as usize * self.row_bytes..(row as usize + 1) * self.row_bytes
    }
}

/// `collect` that reports a refused allocation instead of aborting.
pub(crate) fn collect<T>(items: impl ExactSizeIterator<Item = T>) -> Option<Vec<T>> {
    let mut all = Vec::new();
    all.try_reserve_exact(items.len()).ok()?;
    all.extend(items);
    Some(all)
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store")
            .field("slots", &self.row_of_slot.len())
            .field("rows", &(self.states.len() - 1))
            .field("free", &self.free.len())
            .finish_non_exhaustive()
    }
}
