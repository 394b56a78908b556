#![doc = include_str!("../README.md")]

mod dispatch;
mod error;
mod layout;
mod load;
mod manager;
mod placement;
mod plan;
mod recorder;
mod topology;
mod transfer;

pub use dispatch::StaticDispatch;
pub use error::Error;
pub use layout::{Layout, LayoutDiff};
pub use load::Load;
pub use manager::{Action, Config, Manager, PlanJob, Report, Update};
pub use placement::{LayerMap, Placement};
pub use plan::{plan, replan};
pub use recorder::{Collective, Recorder, SingleRank, Window};
pub use topology::{Expert, Gpu, MAX_LAYERS, MAX_SLOTS, MAX_SLOTS_PER_GPU, Slot, Topology};
pub use transfer::{Message, Source, Transfers};
