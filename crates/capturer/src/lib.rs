#![doc = include_str!("../README.md")]

mod buffer;
mod capturer;
mod config;
mod error;
pub mod hidden;
mod layout;
mod narrow;
mod request;
mod rows;
mod scatter;
mod store;
mod stream;
pub mod wire;

pub use crate::{
    capturer::{Capturer, StepId, StepView, hook},
    config::{Config, Footprint, IndexerLayers, RankSlice, StepLimits},
    error::{CreateError, OpenError, ReadError, StepError},
    layout::{Dtype, Kind, Layout},
    request::RequestRows,
    rows::Rows,
    scatter::{count_load, narrow_and_scatter},
};
