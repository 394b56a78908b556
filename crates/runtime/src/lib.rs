#![doc = include_str!("../README.md")]

mod arrays;
mod batch;
mod bootstrap;
#[cfg(feature = "cuda")]
pub mod cuda;
mod dimensions;
mod engine;
mod error;
pub mod int8;
#[cfg(feature = "metrics")]
mod metrics;
mod model;
pub mod ownership;
mod request;
mod scheduler;
mod settings;
pub mod sim;
mod slabs;
mod table;
mod worker;

pub use arrays::{ArrayError, KernelArrays, KernelInt};
pub use batch::{Batch, Entry, StepOutput, TableUpdate, Work};
pub use bootstrap::{Bootstrap, Unfinished};
pub use dimensions::Dimensions;
pub use engine::{Engine, Progress};
pub use error::{BootstrapError, RuntimeError, SettingsError, WorkerError};
#[cfg(feature = "metrics")]
pub use metrics::Metrics;
pub use model::{Attention, DeviceMemory, Model, ModelShape};
pub use request::{
    Completion, Finish, HiddenStates, LazyPrompt, Pin, PinId, Prompt, Refusal, Request, RequestId,
    SessionId,
};
pub use scheduler::{Parts, Plan, Runtime, Stats};
pub use settings::{Capture, QueueOrder, Rebalancing, Settings, WorkerOptions};
pub use slabs::SlabMap;
pub use table::PageTable;
pub use worker::{Hooks, ModelWorker, TransferEnd};

// The crates whose types appear in this one's signatures, so that an engine needs one dependency.
pub use batchloom_batch_policy as batch_policy;
pub use batchloom_capturer as capturer;
pub use batchloom_eplb as eplb;
pub use batchloom_invariants as invariants;
pub use batchloom_pool_alloc as pool_alloc;
pub use batchloom_prefix_cache as prefix_cache;
