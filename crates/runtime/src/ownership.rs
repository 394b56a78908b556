//! Audits a page table against what the host believes about a pool.
//!
//! The host audit checks the allocator and the cache. This one checks the table that attention
//! reads, which can go wrong on its own: an update that was dropped, or sent to the wrong row.
//! [`Claims`] is the host's side. [`Auditor`] compares it with a table in host memory, and is the
//! CPU twin of the kernel behind `cuda::DeviceAuditor`. Both give the same [`Report`].

mod claims;
mod report;
mod twin;

pub use claims::{Claims, RowClaim};
pub(crate) use report::KINDS;
pub use report::{Fault, Report};
pub use twin::Auditor;
