#![doc = include_str!("../README.md")]

mod allocator;
mod deferred;
mod held;
mod kind;
mod pool;
mod slabs;
mod units;

pub use allocator::{Allocator, FreeList};
pub use deferred::{Deferred, Step};
pub use held::{Foreign, Held};
pub use kind::{Checkpoint, Full, Kind, PerPool, PoolId, Row, State, Window};
pub use pool::{AllocError, Exhausted, Pool};
pub use slabs::Slabs;
pub use units::{PageCount, PageId, PageSize, RowCount, RowId, SlotCount, SlotId, TokenCount};
