//! The kernels, and the device memory that they work on.
//!
//! Building needs no CUDA toolkit, and the driver is loaded only by [`Device::open`]. Everything
//! made from one [`Device`] queues its work on that device's stream, in the order of the calls.
//!
//! ```no_run
//! use batchloom_runtime::cuda::{Device, DeviceAuditor, DeviceTable};
//! # fn main() -> Result<(), batchloom_runtime::cuda::CudaError> {
//! # let claims = batchloom_runtime::ownership::Claims::default();
//! let device = Device::open()?;
//! let mut table = DeviceTable::new(&device, 257, 2048)?;
//! let mut auditor = DeviceAuditor::new(&device)?;
//!
//! table.apply([(1, 0, &[7, 8, 9][..])])?;
//! auditor.start(&claims, &table)?;
//! // On a later step:
//! if let Some(report) = auditor.poll()? {
//!     report.findings(&claims).iter().for_each(|finding| eprintln!("{finding}"));
//! }
//! # Ok(())
//! # }
//! ```
#![expect(unsafe_code, reason = "the driver takes raw addresses")]

mod auditor;
mod capturer;
mod choices;
mod device;
mod kernel;
mod memory;
mod table;

pub use auditor::DeviceAuditor;
pub use capturer::DeviceCapturer;
pub use choices::{ChoicesView, DeviceChoices};
pub use device::Device;
pub use table::{DeviceTable, TableView};

/// Why a call that involves the device failed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CudaError {
    /// The driver's library cannot be loaded.
    #[error("no CUDA driver was found: {0}")]
    NoDriver(String),
    /// The driver or the GPU is too old for the kernels.
    #[error("the kernels need {needed}, but this is {found}")]
    TooOld {
        /// The oldest version that works.
        needed: &'static str,
        /// The version at hand.
        found: String,
    },
    /// The driver refused a call.
    #[error("CUDA error {code}: {message}")]
    Driver {
        /// The `CUresult`.
        code: u32,
        /// The driver's own words.
        message: String,
    },
    /// A size does not fit the kernels' 32-bit indices.
    #[error("{count} {what} are over the limit of {}", u32::MAX)]
    TooLarge {
        /// What was counted.
        what: &'static str,
        /// How many there are.
        count: u64,
    },
    /// A delta does not lie inside the table.
    #[error("entries {start}..{end} of row {row} are outside a table of {rows} rows of {width}")]
    OutsideTable {
        /// The delta's row.
        row: u32,
        /// Its first column.
        start: u32,
        /// The column after its last.
        end: u64,
        /// The table's rows.
        rows: u32,
        /// The entries in each.
        width: u32,
    },
    /// The table or the choices are written on another stream, which the kernel could overtake.
    #[error("the kernel and its input were made on different streams")]
    OtherStream,
    /// An audit was started before the last one's report was taken.
    #[error("the last audit's report has not been taken")]
    Busy,
    /// A report was asked for, but the claims were not uploaded or the graph was not launched.
    #[error("no audit of uploaded claims has been queued")]
    NoAudit,
    /// A graph would freeze this call's data, and replay it stale.
    #[error("this call cannot be captured in a graph")]
    Capturing,
    /// The capturer refused the step, or the step's choices are invalid.
    #[error(transparent)]
    Step(#[from] batchloom_capturer::StepError),
    /// A step was committed whose capture was never queued, or was queued again.
    #[error("the capture kernel ran {0} times between the step's upload and watch, not once")]
    Launches(u64),
    /// The capturer's settings are not those that the device's buffers were sized for.
    #[error("the device capturer was made for another capturer")]
    OtherCapturer,
}

impl From<cudarc::driver::DriverError> for CudaError {
    fn from(error: cudarc::driver::DriverError) -> Self {
        let message = match error.error_string() {
            Ok(message) => message.to_string_lossy().into_owned(),
            Err(_) => format!("{:?}", error.0),
        };
        Self::Driver { code: error.0 as u32, message }
    }
}

type Result<T> = std::result::Result<T, CudaError>;

/// `count` as the 32-bit number that the kernels take.
fn narrow(what: &'static str, count: u64) -> Result<u32> {
    u32::try_from(count).map_err(|_| CudaError::TooLarge { what, count })
}
