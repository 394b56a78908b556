//! A worker without a model, which fails if the scheduler gives it a wrong page.
//!
//! Each slot holds a hash of the tokens up to it, and the next token follows from the newest hash,
//! read back through the page table. So outputs depend on the prompt alone, whatever the settings.
//! It verifies a request's whole chain at admission and in its last step, and each step verifies one more
//! page, in rotation. Its clock is simulated, by a [`CostModel`].

mod attention;
mod chain;
mod clock;
mod device;
#[cfg(feature = "cuda")]
mod gpu;
mod layers;
mod overlap;
mod worker;

use batchloom_pool_alloc::{PoolId, TokenCount};

pub use self::{
    chain::expected_output,
    clock::CostModel,
    layers::{expected_hidden, expected_rows},
    worker::{SimOptions, SimWorker},
};
use crate::RequestId;

/// What a [`SimWorker`] found wrong.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant")]
pub enum SimError {
    #[error(
        "request {request} read stale data from id {id} of the {pool}, near position {position}"
    )]
    Stale { request: RequestId, pool: PoolId, id: u32, position: TokenCount },
    #[error("request {request} was given id {id} of the {pool}, which has no memory")]
    NoMemory { request: RequestId, pool: PoolId, id: u32 },
    #[error("request {request} writes id {id} of the {pool} while a step in flight uses it")]
    Reused { request: RequestId, pool: PoolId, id: u32 },
    #[error("request {request} goes on from position {position}, which is not where its row ends")]
    OutOfStep { request: RequestId, position: TokenCount },
    #[error(
        "a token for expert {expert} of layer {layer} reached slot {slot}, which holds another"
    )]
    WrongExpert { layer: usize, expert: u32, slot: u32 },
    #[error("the stand-in KV needs {0} MiB, which the system refuses")]
    TooLarge(u64),
    #[error("the worker was called out of order")]
    OutOfOrder,
}
