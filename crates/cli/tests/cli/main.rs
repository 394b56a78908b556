//! End-to-end tests of the command.

mod audit;
mod cache;
mod driver;
mod eplb;
mod policy;
mod replay;
mod topk;
