//! End-to-end tests of the command.

mod audit;
mod cache;
mod damage;
mod driver;
mod eplb;
mod exports;
mod policy;
mod replay;
mod topk;
