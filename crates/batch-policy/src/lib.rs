#![doc = include_str!("../README.md")]

mod error;
mod fit;
mod ladder;
mod merge;
mod policy;
#[cfg(feature = "serde")]
mod serial;
mod settings;
mod validate;

pub use error::{Failure, PolicyError, Reason};
pub use ladder::{Alignment, Bucket, Ladder, MAX_BUCKET, Padding};
pub use merge::Stage;
pub use policy::{Eager, Policy, Warning};
pub use settings::{Field, Settings, Value};
