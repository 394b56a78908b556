#![doc = include_str!("../README.md")]

mod encoder;
mod endpoint;
mod mirror;
#[cfg(feature = "zmq")]
mod publisher;
#[cfg(feature = "zmq")]
mod sockets;
mod wire;

pub use encoder::{Encoder, cache_salt};
pub use endpoint::{Endpoint, EndpointError};
#[cfg(feature = "zmq")]
pub use publisher::{Config, Error, Publisher};
pub use wire::Form;
