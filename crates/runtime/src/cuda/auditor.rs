//! Runs `ownership.cu`. The structs here mirror the ones there.

use batchloom_invariants::FaultKind;
use bytemuck::{Pod, Zeroable, bytes_of, cast_slice, pod_read_unaligned};

use super::{
    CudaError, Device, Result, TableView,
    kernel::Kernel,
    memory::{Buffer, Pinned, Uploader},
    narrow,
};
use crate::ownership::{self, Claims, Fault, KINDS, Report};

const PTX: &str = include_str!("../../kernels/ownership.ptx");
/// `WARP_LANES * LANE_ENTRIES`.
const TILE_ENTRIES: usize = 256;
const TALLIES_BYTES: usize = KINDS.len() * size_of::<Tally>();
/// Fills the host's tallies between audits, so that one which never ran cannot pass as clean.
const UNWRITTEN: u8 = 0xFF;

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Tally {
    count: u64,
    inverted_page: u32,
    has_rows: u32,
    inverted_low_row: u32,
    high_row: u32,
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RowClaim {
    checksum: u64,
    row: u32,
    first: u32,
    shared: u32,
    entries: u32,
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Tile {
    claim: u32,
    start: u32,
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    rows: u64,
    tiles: u64,
    ids: u64,
    checksums: u64,
    marks: u64,
    total: u32,
    row_count: u32,
    tile_count: u32,
    free_end: u32,
    cached_end: u32,
    held_end: u32,
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Args {
    header: u64,
    tallies: u64,
    table: u64,
    table_rows: u32,
    table_width: u32,
}

/// Audits a page table on the device, one audit at a time, without making the host wait.
///
/// Call [`start`](Self::start), and [`poll`](Self::poll) on later steps. For a graph, capture
/// [`enqueue`](Self::enqueue) once. Each audit is then [`upload`](Self::upload), the graph's
/// launch, and [`watch`](Self::watch). The graph stays valid however the claims grow.
#[derive(Debug)]
pub struct DeviceAuditor {
    device: Device,
    kernels: [Kernel<Args>; 3],
    uploader: Uploader,
    /// A graph holds the addresses of these three.
    header: Buffer,
    tallies: Buffer,
    downloaded: Pinned,
    /// These two are reached through the header, so they can move.
    lists: Buffer,
    scratch: Buffer,
    rows: Vec<RowClaim>,
    tiles: Vec<Tile>,
    has_claims: bool,
    pending: bool,
}

impl DeviceAuditor {
    /// Loads the kernels. The buffers grow with the claims.
    pub fn new(device: &Device) -> Result<Self> {
        device.refuse_capture()?;
        let names = ["ownership_mark", "ownership_judge", "ownership_blame"];
        Ok(Self {
            device: device.clone(),
            kernels: Kernel::load(device, PTX, names)?,
            uploader: Uploader::default(),
            header: Buffer::zeroed(device, size_of::<Header>())?,
            tallies: Buffer::zeroed(device, TALLIES_BYTES)?,
            downloaded: Pinned::new(device, TALLIES_BYTES, UNWRITTEN)?,
            lists: Buffer::zeroed(device, 0)?,
            scratch: Buffer::zeroed(device, 0)?,
            rows: Vec::new(),
            tiles: Vec::new(),
            has_claims: false,
            pending: false,
        })
    }

    /// Queues an audit of `table` as it will be once the work queued so far has run.
    ///
    /// Fails with [`CudaError::Busy`] until the last report has been taken.
    pub fn start<'t>(&mut self, claims: &Claims, table: impl Into<TableView<'t>>) -> Result<()> {
        let args = self.args(table.into())?;
        self.upload(claims)?;
        // SAFETY: `upload` refuses to be captured, so this runs once, and `watch` follows.
        unsafe { self.launch(&args) }?;
        self.watch()
    }

    /// Whether an audit has started whose report has not been taken.
    pub fn is_pending(&self) -> bool {
        self.pending
    }

    /// Takes the pending audit's report, if it is ready.
    pub fn poll(&mut self) -> Result<Option<Report>> {
        if !self.pending {
            return Ok(None);
        }
        self.device.refuse_capture()?;
        if self.downloaded.is_ready()? { self.wait() } else { Ok(None) }
    }

    /// Waits for the pending audit, if there is one, and takes its report.
    pub fn wait(&mut self) -> Result<Option<Report>> {
        if !self.pending {
            return Ok(None);
        }
        self.device.refuse_capture()?;
        let downloaded = self.downloaded.wait()?;
        let tallies: [Tally; KINDS.len()] = pod_read_unaligned(downloaded);
        downloaded.fill(UNWRITTEN);
        self.pending = false;
        if tallies[0].has_rows > 1 {
            return Err(CudaError::NoAudit);
        }
        Ok(Some(Report::new(KINDS.into_iter().zip(tallies).map(|(kind, tally)| Fault {
            kind,
            count: tally.count,
            page: (kind != FaultKind::TableMismatch).then_some(!tally.inverted_page),
            rows: (tally.has_rows != 0).then_some([!tally.inverted_low_row, tally.high_row]),
        }))))
    }

    /// Queues a copy of `claims` to the device, for the audits that follow. Not for a graph.
    pub fn upload(&mut self, claims: &Claims) -> Result<()> {
        self.refuse_if_busy()?;
        let (free, cached, held) = (claims.free(), claims.cached(), claims.held());
        let held_end = narrow("listed ids", (free.len() + cached.len() + held.len()) as u64)?;
        let row_count = narrow("rows", claims.rows().len() as u64)?;
        self.cut_into_tiles(claims);
        let tile_count = narrow("tiles of rows", self.tiles.len() as u64)?;

        let (rows, tiles): (&[u8], &[u8]) = (cast_slice(&self.rows), cast_slice(&self.tiles));
        let parts = [rows, tiles, cast_slice(free), cast_slice(cached), cast_slice(held)];
        let checksums_bytes = self.rows.len() * size_of::<u64>();
        let marks_bytes = (claims.total() as usize).next_multiple_of(4);
        // From here to the end, the header on the device may point at freed memory.
        self.has_claims = false;
        self.lists.grow(&self.device, parts.iter().map(|part| part.len()).sum())?;
        self.scratch.grow(&self.device, checksums_bytes + marks_bytes)?;
        let header = Header {
            rows: self.lists.address,
            tiles: self.lists.address + rows.len() as u64,
            ids: self.lists.address + (rows.len() + tiles.len()) as u64,
            checksums: self.scratch.address,
            marks: self.scratch.address + checksums_bytes as u64,
            total: claims.total(),
            row_count,
            tile_count,
            free_end: free.len() as u32,
            cached_end: (free.len() + cached.len()) as u32,
            held_end,
        };
        self.uploader.copy(&self.device, &parts, &self.lists)?;
        self.uploader.copy(&self.device, &[bytes_of(&header)], &self.header)?;
        self.has_claims = true;
        Ok(())
    }

    /// Queues an audit of `table` against the last upload. A graph may capture this.
    ///
    /// # Safety
    /// The audit must run on this device's stream, while this auditor and the table live, with
    /// no report pending, and not after an [`upload`](Self::upload) that failed.
    pub unsafe fn enqueue<'t>(&mut self, table: impl Into<TableView<'t>>) -> Result<()> {
        let args = self.args(table.into())?;
        // SAFETY: the caller vouches for every run.
        unsafe { self.launch(&args) }
    }

    /// Makes the last audit on the stream the pending one. Call it after the graph's launch.
    pub fn watch(&mut self) -> Result<()> {
        self.refuse_if_busy()?;
        if !self.has_claims {
            return Err(CudaError::NoAudit);
        }
        self.downloaded.release()?;
        self.pending = true;
        Ok(())
    }

    fn refuse_if_busy(&self) -> Result<()> {
        if self.pending { Err(CudaError::Busy) } else { self.device.refuse_capture() }
    }

    fn args(&self, table: TableView<'_>) -> Result<Args> {
        if table.device.is_some_and(|device| device.stream != self.device.stream) {
            return Err(CudaError::OtherStream);
        }
        Ok(Args {
            header: self.header.address,
            tallies: self.tallies.address,
            table: table.address,
            table_rows: table.rows,
            table_width: table.width,
        })
    }

    /// Rows differ in length a thousandfold, so warps take equal tiles and not whole rows.
    fn cut_into_tiles(&mut self, claims: &Claims) {
        self.rows.clear();
        self.tiles.clear();
        for (claim, row) in (0..).zip(claims.rows()) {
            let ownership::RowClaim { checksum, row, first, shared, entries, .. } = *row;
            self.rows.push(RowClaim { checksum, row, first, shared, entries });
            self.tiles
                .extend((0..entries).step_by(TILE_ENTRIES).map(|start| Tile { claim, start }));
        }
    }

    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    unsafe fn launch(&mut self, args: &Args) -> Result<()> {
        self.tallies.clear_start(&self.device, TALLIES_BYTES)?;
        for kernel in &self.kernels {
            // A full grid, because a graph cannot resize it for later claims.
            // SAFETY: the header is all zeros or describes live buffers; the caller vouches for
            // the table.
            unsafe { kernel.launch(args, u32::MAX) }?;
        }
        // SAFETY: the memory is read only while a report is pending, and so after `watch`.
        unsafe { self.downloaded.download(&self.tallies, TALLIES_BYTES) }
    }
}
