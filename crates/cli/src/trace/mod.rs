//! Request traces: read from a file, or the built-in workload.

mod built_in;
mod fields;
mod prompt;
mod read;
#[cfg(test)]
mod tests;

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use batchloom_pool_alloc::PageSize;
use batchloom_prefix_cache::Namespace;

pub(crate) use self::{fields::MAX_PROMPT_TOKENS, prompt::TracePrompt};
use crate::{input, size};

const MAX_FILE_MIB: u64 = 1024;

#[derive(Debug, Clone, clap::Args)]
pub(crate) struct TraceArgs {
    /// Requests as JSON Lines, or `-` for standard input [default: built-in multi-turn chats]
    pub trace: Option<PathBuf>,
    /// Prompt tokens that each of the trace's `hash_ids` stands for
    #[arg(long, value_name = "TOKENS", default_value = "512", value_parser = size::parse_page_size)]
    trace_block: PageSize,
}

impl TraceArgs {
    pub(crate) fn load(&self) -> Result<Trace> {
        let Some(path) = &self.trace else {
            let name = "the built-in workload".into();
            return Ok(Trace { name, built_in: true, requests: built_in::chats() });
        };
        let name = input::name(path).into_owned();
        let requests =
            read::requests(&name, &input::read_text(path, MAX_FILE_MIB)?, self.trace_block)?;
        Ok(Trace { name, built_in: false, requests })
    }
}

#[derive(Debug)]
pub(crate) struct Trace {
    /// What messages and reports call it.
    pub name: String,
    pub built_in: bool,
    /// In the file's order. There is at least one.
    pub requests: Vec<TraceRequest>,
}

impl Trace {
    /// Indices of `requests` by arrival; those that arrive together keep the file's order.
    pub(crate) fn arrival_order(&self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.requests.len()).collect();
        order.sort_by_key(|&index| self.requests[index].arrival);
        order
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct TraceRequest {
    /// Where the request starts in its file, from 1.
    pub line: usize,
    /// Time since the trace's earliest request.
    pub arrival: Duration,
    /// In a session, the turn's new tokens; only then may it be empty.
    pub prompt: TracePrompt,
    pub output_len: u32,
    pub priority: Option<i32>,
    pub namespace: Namespace,
    /// Sessions are numbered from 0 as they first appear.
    pub session: Option<u64>,
}
