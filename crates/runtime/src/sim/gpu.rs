//! Keeps a page table on a real GPU, and audits it there.

use batchloom_invariants::Finding;
use batchloom_pool_alloc::PoolId;

use crate::{
    Batch, Dimensions,
    cuda::{CudaError, Device, DeviceAuditor, DeviceTable},
    ownership::Claims,
    scheduler::kind,
};

#[derive(Debug)]
pub(super) struct GpuTable {
    pool: PoolId,
    table: DeviceTable,
    auditor: DeviceAuditor,
    /// Those of the pending audit.
    claims: Claims,
}

impl GpuTable {
    pub(super) fn new(
        gpu: &Device,
        pool: PoolId,
        dimensions: &Dimensions,
    ) -> Result<Self, CudaError> {
        let table =
            DeviceTable::new(gpu, dimensions.pools[PoolId::Row] + 1, dimensions.row_width().0)?;
        Ok(Self { pool, table, auditor: DeviceAuditor::new(gpu)?, claims: Claims::default() })
    }

    /// Queues the batch's updates and its audit. An audit is skipped while the last still runs.
    pub(super) fn launch(
        &mut self,
        batch: &Batch,
        findings: &mut Vec<Finding>,
    ) -> Result<(), CudaError> {
        let updates = batch.table_updates().filter(|update| update.pool == self.pool);
        self.table
            .apply(updates.map(|it| (it.row.0, it.start.0, bytemuck::cast_slice(it.pages))))?;
        findings.extend(self.auditor.poll()?.iter().flat_map(|it| it.findings(&self.claims)));
        let claims = batch.claims().iter().find(|claims| claims.pool() == kind(self.pool));
        if let Some(claims) = claims.filter(|_| !self.auditor.is_pending()) {
            self.claims.clone_from(claims);
            self.auditor.start(claims, &self.table)?;
        }
        Ok(())
    }

    pub(super) fn wait(&mut self) -> Result<Vec<Finding>, CudaError> {
        Ok(self.auditor.wait()?.map_or(Vec::new(), |report| report.findings(&self.claims)))
    }
}
