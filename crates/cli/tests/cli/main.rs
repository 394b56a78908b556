//! End-to-end tests of the command.

mod audit;
mod cache;
mod driver;
mod policy;
mod topk;
