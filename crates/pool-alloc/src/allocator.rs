//! The allocator trait, over plain ids, and the default implementation.

use std::fmt;

/// Chooses which ids to hand out. A [`Pool`](crate::Pool) wraps one and turns its ids into handles.
///
/// Ids are `1..=total()`. Equal calls must give equal ids, or ranks will disagree.
pub trait Allocator: fmt::Debug + Send {
    /// The highest id. It never changes.
    fn total(&self) -> u32;

    /// How many ids [`allocate`](Self::allocate) could hand out now.
    fn available(&self) -> u32;

    /// How many ids are free. That is more than are available only if another pool has taken
    /// their memory, as with [`Slabs`](crate::Slabs).
    fn unused(&self) -> u32 {
        self.available()
    }

    /// Appends `count` free ids to `ids`. The pool never asks for more than are available.
    fn allocate(&mut self, count: u32, ids: &mut Vec<u32>);

    /// Takes back ids that it handed out.
    fn free(&mut self, ids: &[u32]);

    /// Lists the free ids, in any number of slices, from the structure that really holds them.
    fn list_free(&self, visit: &mut dyn FnMut(&[u32]));
}

/// A stack of free ids. Taking or returning any number of them is one memory copy.
#[derive(Debug, Clone)]
pub struct FreeList {
    total: u32,
    /// Ids above this were never handed out, so a large pool costs nothing until it is used.
    touched: u32,
    returned: Vec<u32>,
}

impl FreeList {
    /// A list in which `1..=total` are free.
    pub fn new(total: u32) -> Self {
        Self { total, touched: 0, returned: Vec::new() }
    }
}

impl Allocator for FreeList {
    fn total(&self) -> u32 {
        self.total
    }

    fn available(&self) -> u32 {
        self.total - self.touched + self.returned.len() as u32
    }

    fn allocate(&mut self, count: u32, ids: &mut Vec<u32>) {
        let reused = self.returned.len().min(count as usize);
        let keep = self.returned.len() - reused;
        ids.reserve(count as usize);
        ids.extend_from_slice(&self.returned[keep..]);
        self.returned.truncate(keep);

        let before = self.touched;
        self.touched += count - reused as u32;
        ids.extend((before..self.touched).map(|id| id + 1));
    }

    fn free(&mut self, ids: &[u32]) {
        self.returned.extend_from_slice(ids);
    }

    fn list_free(&self, visit: &mut dyn FnMut(&[u32])) {
        visit(&self.returned);
        let mut run = [0; 1024];
        for before in (self.touched..self.total).step_by(run.len()) {
            let len = run.len().min((self.total - before) as usize);
            for (offset, id) in run[..len].iter_mut().enumerate() {
                *id = before + 1 + offset as u32;
            }
            visit(&run[..len]);
        }
    }
}
