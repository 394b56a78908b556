//! A dense page table in device memory.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::{
    CudaError, Device, Result,
    kernel::Kernel,
    memory::{Buffer, Uploader},
    narrow,
};

const PTX: &str = include_str!("../../kernels/table.ptx");

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Write {
    cell: u32,
    page: u32,
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Scatter {
    writes: u64,
    cells: u64,
    write_count: u32,
    cell_count: u32,
}

/// A table of 32-bit page ids on the device, row after row: a [`DeviceTable`] or an engine's own.
#[derive(Debug, Clone, Copy)]
pub struct TableView<'a> {
    pub(super) address: u64,
    pub(super) rows: u32,
    pub(super) width: u32,
    /// Where a [`DeviceTable`] is updated.
    pub(super) device: Option<&'a Device>,
}

impl TableView<'_> {
    /// Borrows an engine's table, whose rows start `width` entries apart. It is never written.
    ///
    /// # Safety
    /// `address` must be a 4-byte aligned device pointer to `rows * width` entries, valid until
    /// every audit of it has run. Writes to it must be ordered against the auditor's stream.
    pub unsafe fn from_raw(address: u64, rows: u32, width: u32) -> Self {
        Self { address, rows, width, device: None }
    }
}

impl<'a> From<&'a DeviceTable> for TableView<'a> {
    fn from(table: &'a DeviceTable) -> Self {
        let DeviceTable { rows, width, .. } = *table;
        Self { address: table.address(), rows, width, device: Some(&table.device) }
    }
}

/// The runtime's own copy of the page table, kept up to date by deltas.
#[derive(Debug)]
pub struct DeviceTable {
    device: Device,
    rows: u32,
    width: u32,
    cells: Buffer,
    scatter: Kernel<Scatter>,
    uploader: Uploader,
    uploaded: Buffer,
    writes: Vec<Write>,
    /// The cells that each delta covers.
    covered: Vec<Range<u32>>,
}

impl DeviceTable {
    /// A table of `rows` rows of `width` entries, all 0. Row ids run from 0 to `rows - 1`.
    pub fn new(device: &Device, rows: u32, width: u32) -> Result<Self> {
        let cell_count = narrow("table entries", u64::from(rows) * u64::from(width))?;
        device.refuse_capture()?;
        let [scatter] = Kernel::load(device, PTX, ["table_scatter"])?;
        Ok(Self {
            device: device.clone(),
            rows,
            width,
            cells: Buffer::zeroed(device, cell_count as usize * size_of::<u32>())?,
            scatter,
            uploader: Uploader::default(),
            uploaded: Buffer::zeroed(device, 0)?,
            writes: Vec::new(),
            covered: Vec::new(),
        })
    }

    /// The device pointer to row 0, for attention to read. It never changes.
    pub fn address(&self) -> u64 {
        self.cells.address
    }

    /// Queues a step's `(row, start, pages)` deltas as one copy and one launch.
    ///
    /// Where deltas overlap, the last wins. If any lies outside the table, none is applied.
    pub fn apply<'p>(
        &mut self,
        deltas: impl IntoIterator<Item = (u32, u32, &'p [u32])>,
    ) -> Result<()> {
        self.flatten(deltas)?;
        if self.writes.is_empty() {
            return Ok(());
        }
        self.device.refuse_capture()?;
        let writes: &[u8] = bytemuck::cast_slice(&self.writes);
        self.uploaded.grow(&self.device, writes.len())?;
        self.uploader.copy(&self.device, &[writes], &self.uploaded)?;
        let args = Scatter {
            writes: self.uploaded.address,
            cells: self.cells.address,
            // There is at most one write for each cell.
            write_count: self.writes.len() as u32,
            cell_count: self.rows * self.width,
        };
        // SAFETY: the buffers have these sizes, and are freed in stream order.
        unsafe { self.scatter.launch(&args, args.write_count) }
    }

    fn flatten<'p>(
        &mut self,
        deltas: impl IntoIterator<Item = (u32, u32, &'p [u32])>,
    ) -> Result<()> {
        let Self { rows, width, .. } = *self;
        self.writes.clear();
        self.covered.clear();
        for (row, start, pages) in deltas.into_iter().filter(|(.., pages)| !pages.is_empty()) {
            let end = u64::from(start) + pages.len() as u64;
            if row >= rows || end > width.into() {
                return Err(CudaError::OutsideTable { row, start, end, rows, width });
            }
            let cells = row * width + start..row * width + end as u32;
            self.writes.extend(cells.clone().zip(pages).map(|(cell, &page)| Write { cell, page }));
            self.covered.push(cells);
        }
        // The kernel's threads run in any order, so overlaps are settled here.
        self.covered.sort_unstable_by_key(|cells| cells.start);
        if self.covered.windows(2).any(|pair| pair[0].end > pair[1].start) {
            self.writes.reverse();
            self.writes.sort_by_key(|write| write.cell);
            self.writes.dedup_by_key(|write| write.cell);
        }
        Ok(())
    }
}
