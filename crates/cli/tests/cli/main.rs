//! End-to-end tests of the command.

mod audit;
mod driver;
mod policy;
mod topk;
