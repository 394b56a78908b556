//! Requests in the form of Mooncake's traces.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use batchloom_runtime::prefix_cache::Token;
use serde::Deserialize;

/// Prompt tokens that each of a request's `hash_ids` stands for.
const BLOCK: usize = 512;

#[derive(Debug, Deserialize)]
pub(crate) struct Line {
    /// In milliseconds.
    #[serde(default)]
    timestamp: u64,
    input_length: usize,
    pub output_length: u32,
    hash_ids: Vec<Token>,
}

impl Line {
    pub(crate) fn arrival(&self) -> Duration {
        Duration::from_millis(self.timestamp)
    }

    /// The trace has no text, so each block repeats its id.
    pub(crate) fn prompt(&self) -> Vec<Token> {
        self.hash_ids.iter().flat_map(|&id| [id; BLOCK]).take(self.input_length).collect()
    }
}

/// The requests of a file, by arrival.
pub(crate) fn read(path: &Path) -> Result<Vec<Line>> {
    let text = fs::read_to_string(path)?;
    let lines = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter();
    let mut lines: Vec<Line> = lines.collect::<Result<_, _>>()?;
    for (number, line) in (1..).zip(&lines) {
        let blocks = line.input_length.div_ceil(BLOCK);
        ensure!(line.hash_ids.len() >= blocks, "request {number} needs {blocks} hash_ids");
    }
    lines.sort_by_key(|line| line.timestamp);
    lines.first().context("it has no requests")?;
    Ok(lines)
}

/// Chats that share a system prompt and grow by two blocks a turn. They come in a scrambled order,
/// so that round-robin does not happen to keep a chat on one worker.
pub(crate) fn chats(chats: u32, turns: u32) -> Vec<Line> {
    let mut lines = Vec::new();
    for turn in 1..=turns {
        let mut order = Vec::from_iter(0..chats);
        order.sort_by_key(|chat| (chat + 1).wrapping_mul(0x9E37_79B1).rotate_left(turn * 5));
        for chat in order {
            let history = (1..=2 * turn).map(|block| chat * 2 * turns + block);
            let hash_ids: Vec<_> = [0].into_iter().chain(history).collect();
            let (timestamp, input_length) = (lines.len() as u64 * 100, hash_ids.len() * BLOCK);
            lines.push(Line { timestamp, input_length, output_length: 40, hash_ids });
        }
    }
    lines
}
