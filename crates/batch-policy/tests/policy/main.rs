//! The batch policy through its public interface.

mod fit;
mod golden;
mod ladders;
mod rules;

use batchloom_batch_policy::{Failure, PolicyError};

/// The ids of the rules that `result` breaks, in order.
fn broken<T>(result: Result<T, PolicyError>) -> Vec<String> {
    result.err().map_or(Vec::new(), |error| error.failures.iter().map(Failure::rule).collect())
}
