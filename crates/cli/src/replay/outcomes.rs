//! What became of each request, and whether its captured rows are right.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, ensure};
use batchloom_prefix_cache::Token;
use batchloom_runtime::{Capture, Completion, Refusal, sim};
use serde::Serialize;

use crate::trace::Trace;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Finished,
    Refused,
    /// Also any request that a violation has cut short.
    #[default]
    Aborted,
}

/// A line of `--requests`.
#[derive(Debug, Clone, Default, Serialize)]
pub(super) struct Outcome {
    line: usize,
    pub status: Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    prompt_tokens: u32,
    hit_tokens: u32,
    pub output_tokens: usize,
    retractions: u32,
    pub first_token_ms: Option<f64>,
    pub latency_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_ids: Option<Vec<Token>>,
    #[serde(skip)]
    digest: u64,
}

#[derive(Debug)]
pub(super) struct Outcomes<'a> {
    trace: &'a Trace,
    /// In the trace's order.
    pub all: Vec<Outcome>,
    keeps_output: bool,
    capture: Option<Capture>,
    histories: HashMap<u64, Vec<Token>>,
    pub verified_rows: u64,
}

/// FNV-1a over whole words, which is the same on every platform and in every release.
fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    let mix = |hash: u64, word: u64| (hash ^ word).wrapping_mul(0x100_0000_01B3).rotate_left(29);
    words.into_iter().fold(0xCBF2_9CE4_8422_2325, mix)
}

impl<'a> Outcomes<'a> {
    pub(super) fn new(trace: &'a Trace, keeps_output: bool, capture: Option<Capture>) -> Self {
        let pending = trace.requests.iter().map(|request| Outcome {
            line: request.line,
            prompt_tokens: request.prompt.len().0,
            ..Outcome::default()
        });
        Self {
            trace,
            all: pending.collect(),
            keeps_output,
            capture,
            histories: HashMap::new(),
            verified_rows: 0,
        }
    }

    pub(super) fn refused(&mut self, index: usize, refusal: &Refusal) {
        let reason = match refusal {
            // A replay opens each session before its first turn, and closes it after its last.
            Refusal::NoSession(_) => "its session has timed out".into(),
            refusal => refusal.to_string(),
        };
        (self.all[index].status, self.all[index].reason) = (Status::Refused, Some(reason));
    }

    pub(super) fn completed(&mut self, completion: Completion) -> Result<()> {
        let index = completion.id.0 as usize;
        let request = &self.trace.requests[index];
        // A request is submitted between steps, but has waited since its time in the trace.
        let since = if request.session.is_some() { completion.arrived } else { request.arrival };
        let millis = |time: Duration| time.saturating_sub(since).as_micros() as f64 / 1e3;
        let is_complete = completion.finish.is_complete();
        self.all[index] = Outcome {
            line: request.line,
            status: if is_complete { Status::Finished } else { Status::Aborted },
            reason: (!is_complete).then(|| completion.finish.to_string()),
            prompt_tokens: completion.prompt_tokens.0,
            hit_tokens: completion.hit_tokens.0,
            output_tokens: completion.output.len(),
            retractions: completion.retractions,
            first_token_ms: completion.first_token.map(millis),
            latency_ms: Some(millis(completion.ended)),
            output_ids: self.keeps_output.then(|| completion.output.clone()),
            digest: digest(completion.output.iter().map(|&token| token.into())),
        };
        let Some(capture) = self.capture.filter(|_| is_complete) else { return Ok(()) };
        self.verify_rows(capture, completion)
            .with_context(|| format!("the request on line {}", request.line))
    }

    fn verify_rows(&mut self, capture: Capture, completion: Completion) -> Result<()> {
        let request = &self.trace.requests[completion.id.0 as usize];
        let mut alone = Vec::new();
        let tokens = request.session.map_or(&mut alone, |id| self.histories.entry(id).or_default());
        request.prompt.write(tokens);
        tokens.extend(completion.output);
        let rows = completion.rows.context("it has no rows")??;
        ensure!(
            rows.to_vec() == sim::expected_rows(&tokens[..tokens.len() - 1], capture),
            "its rows are wrong"
        );
        self.verified_rows += rows.shape()[0] as u64;
        Ok(())
    }

    pub(super) fn with_status(&self, status: Status) -> impl Iterator<Item = &Outcome> {
        self.all.iter().filter(move |outcome| outcome.status == status)
    }

    pub(super) fn output_digest(&self) -> String {
        format!("{:016x}", digest(self.with_status(Status::Finished).map(|outcome| outcome.digest)))
    }
}
