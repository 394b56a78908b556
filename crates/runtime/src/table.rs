//! A page table in host memory, kept current by each batch's updates.

use batchloom_invariants::Finding;
use batchloom_pool_alloc::{PageId, PoolId, RowId};

use crate::{Batch, Dimensions, KernelArrays, SlabMap, ownership::Auditor};

/// A worker's copy of one pool's page table, from which it fills its kernels' arrays.
#[derive(Debug)]
pub struct PageTable {
    pub(crate) pool: PoolId,
    pub(crate) dimensions: Dimensions,
    pub(crate) dcp_rank: u32,
    /// Rows grow with use, so a long context limit costs nothing.
    rows: Vec<Vec<PageId>>,
    pub(crate) slabs: SlabMap,
    auditor: Auditor,
}

impl PageTable {
    /// The table of the full-attention layers.
    pub fn full(dimensions: &Dimensions) -> Self {
        Self::of(PoolId::Full, dimensions)
    }

    /// The table of the sliding-window layers.
    pub fn window(dimensions: &Dimensions) -> Self {
        Self::of(PoolId::Window, dimensions)
    }

    fn of(pool: PoolId, dimensions: &Dimensions) -> Self {
        let (slabs, auditor) = (SlabMap::new(dimensions, pool), Auditor::default());
        Self { pool, dimensions: *dimensions, dcp_rank: 0, rows: Vec::new(), slabs, auditor }
    }

    /// Gives the arrays of one rank under decode context parallelism. Position `p` is on rank
    /// `p % dcp`, and `rank` is taken modulo `dcp` too.
    #[must_use]
    pub fn on_dcp_rank(self, rank: u32) -> Self {
        Self { dcp_rank: rank % self.dimensions.dcp, ..self }
    }

    /// Applies the updates of `batch`. Call it for every batch, in order.
    pub fn apply(&mut self, batch: &Batch) {
        self.slabs.apply(batch);
        for update in batch.table_updates().filter(|update| update.pool == self.pool) {
            if self.rows.len() <= update.row.as_usize() {
                self.rows.resize_with(update.row.as_usize() + 1, Vec::new);
            }
            let row = &mut self.rows[update.row.as_usize()];
            let entries = update.start.as_usize()..update.start.as_usize() + update.pages.len();
            if row.len() < entries.end {
                row.resize(entries.end, PageId(0));
            }
            row[entries].copy_from_slice(update.pages);
        }
    }

    /// A row. Entries past its request's length, or before its window, are stale.
    #[inline]
    pub fn row(&self, row: RowId) -> &[PageId] {
        self.rows.get(row.as_usize()).map_or(&[], Vec::as_slice)
    }

    /// The arrays for the forward pass of `batch`, the last one applied.
    pub fn arrays<'a>(&'a self, batch: &'a Batch) -> KernelArrays<'a> {
        KernelArrays { table: self, batch, part: 0 }
    }

    /// Audits this table, if `batch` has [claims](Batch::claims) on it. This is the CPU twin of the
    /// ownership kernel.
    pub fn audit(&mut self, batch: &Batch, findings: &mut Vec<Finding>) {
        let kind = crate::scheduler::kind(self.pool);
        for claims in batch.claims().iter().filter(|claims| claims.pool() == kind) {
            let row =
                |row| self.rows.get(row as usize).map_or(&[][..], |it| bytemuck::cast_slice(it));
            findings.extend(self.auditor.check(claims, row).findings(claims));
        }
    }
}
