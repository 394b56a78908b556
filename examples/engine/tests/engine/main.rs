//! The engine against unpaged models: tiny random ones, and transformers' outputs for real ones.

mod command;
mod real;
mod references;
mod scenarios;
mod serving;
mod tiny;
