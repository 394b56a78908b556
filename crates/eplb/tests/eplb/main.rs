//! The crate's promises, checked through its public API.

mod dispatch;
mod manager;
mod oracle;
mod placement;
mod plan;
mod recorder;
mod support;
mod transfer;
