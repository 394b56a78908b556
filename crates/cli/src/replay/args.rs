//! The flags of `batchloom replay`, and how they override a config file.

use std::path::PathBuf;

use batchloom_prefix_cache::Eviction;
use batchloom_runtime::{Capture, QueueOrder, Settings};
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::{device::DeviceChoice, size, trace::TraceArgs};

const EXAMPLES: &str = "Examples:
  batchloom replay trace.jsonl --capacity 1M --html report.html
  batchloom replay trace.jsonl --window 4096 --state-slots 1024 --json
  batchloom replay trace.jsonl --config engine.toml --requests results.jsonl";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    pub trace: TraceArgs,
    /// Settings, a cost model and a model's shape, as TOML. Flags win over it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where the page table is audited [default: auto]
    #[arg(long)]
    pub device: Option<DeviceChoice>,
    /// Run at this many times real time, instead of as fast as possible
    #[arg(long, value_name = "X", value_parser = parse_pace)]
    pub pace: Option<f64>,
    #[command(flatten)]
    pub flags: Flags,
    #[command(flatten)]
    pub files: Files,
    #[command(flatten)]
    pub exports: super::exports::Args,
}

/// Each is named after the setting that it overrides.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Scheduler")]
pub(crate) struct Flags {
    /// Tokens in a page [default: 64]
    #[arg(long, value_name = "TOKENS", value_parser = size::parse_u32)]
    page_size: Option<u32>,
    /// Tokens in the KV pool [default: 4M]
    #[arg(long, value_name = "TOKENS", value_parser = size::parse_u32)]
    capacity: Option<u32>,
    /// Which cached pages go first [default: adaptive]
    #[arg(long, value_name = "NAME", value_parser = one_of(Eviction::ALL.map(|it| (it.name(), it))))]
    eviction: Option<Eviction>,
    /// The order of admission [default: fcfs]
    #[arg(long, value_name = "ORDER", value_parser = one_of(QUEUE_ORDERS))]
    queue: Option<QueueOrder>,
    /// The most requests in a batch [default: 256]
    #[arg(long, value_name = "N", value_parser = size::parse_u32)]
    max_running: Option<u32>,
    /// Prompt tokens in one step; 0 keeps prompts whole [default: 8192]
    #[arg(long, value_name = "TOKENS", value_parser = size::parse_u32)]
    chunk: Option<u32>,
    /// Decode in the same batch as a prefill
    #[arg(long)]
    mixed: bool,
    /// Plan each step only once the last has completed
    #[arg(long)]
    no_overlap: bool,
    /// Share no prefixes
    #[arg(long)]
    no_cache: bool,
    /// Steps between full audits; 0 turns the checks off [default: by pool size, at most 1000]
    #[arg(long, value_name = "N", value_parser = size::parse_u32)]
    audit_every: Option<u32>,
    /// Return every request's top-k rows, and verify them
    #[arg(long, value_name = "WHAT", value_parser = one_of(CAPTURES))]
    capture: Option<Capture>,

    /// Add sliding-window layers of this span
    #[arg(long, value_name = "TOKENS", value_parser = size::parse_u32, help_heading = "Modes")]
    window: Option<u32>,
    /// Add recurrent (Mamba) layers, with this many state slots
    #[arg(long, value_name = "N", value_parser = size::parse_u32, help_heading = "Modes")]
    state_slots: Option<u32>,
    /// Keep cached recurrent states in a pool of their own, in int8
    #[arg(long, help_heading = "Modes")]
    int8_checkpoints: bool,
    /// Let KV pages, window pages and states share one byte budget
    #[arg(long, help_heading = "Modes")]
    unified: bool,
    /// Draft tokens to verify in each decode step
    #[arg(long, value_name = "N", value_parser = size::parse_u32, help_heading = "Modes")]
    draft_tokens: Option<u32>,
    /// Ranks over which each context is spread
    #[arg(long, value_name = "N", value_parser = size::parse_u32, help_heading = "Modes")]
    dcp: Option<u32>,
    /// Only decode: each prompt's KV arrives from another machine
    #[arg(long, help_heading = "Modes")]
    remote_prefill: bool,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Output")]
pub(crate) struct Files {
    /// Write each request's result, as JSON Lines in the trace's order
    #[arg(long, value_name = "FILE")]
    pub requests: Option<PathBuf>,
    /// Include the generated tokens there
    #[arg(long, requires = "requests")]
    pub output_ids: bool,
    /// Write the report as one self-contained page, with charts
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Write who holds each page, for `batchloom audit`
    #[arg(long, value_name = "FILE")]
    pub snapshot: Option<PathBuf>,
    /// The step to take the snapshot at [default: the end, or a violation]
    #[arg(long, value_name = "STEP", requires = "snapshot", value_parser = size::parse)]
    pub snapshot_at: Option<u64>,
}

const QUEUE_ORDERS: [(&str, QueueOrder); 3] =
    [("fcfs", QueueOrder::Fcfs), ("lpm", QueueOrder::Lpm), ("priority", QueueOrder::Priority)];
const CAPTURES: [(&str, Capture); 2] =
    [("experts", Capture::Experts), ("indexer", Capture::Indexer)];

pub(super) fn one_of<T: Copy + Send + Sync + 'static, const N: usize>(
    choices: [(&'static str, T); N],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.map(|(name, _)| name)).try_map(move |name| {
        choices.iter().find(|choice| choice.0 == name).map(|choice| choice.1).ok_or("unknown")
    })
}

fn parse_pace(text: &str) -> Result<f64, &'static str> {
    let pace = text.parse().ok().filter(|pace| (1e-3..=1e9).contains(pace));
    pace.ok_or("expected a number from 0.001 to 1e9")
}

impl Flags {
    /// Overrides `settings`, and returns the keys that the flags have set.
    pub(super) fn apply(&self, settings: &mut Settings) -> Vec<&'static str> {
        let mut keys = Vec::new();
        macro_rules! set {
            (values: $($value:ident),*; switches: $($switch:ident),*) => {
                $(if let Some(value) = self.$value {
                    settings.$value = value.into();
                    keys.push(stringify!($value));
                })*
                $(if self.$switch {
                    settings.$switch = true;
                    keys.push(stringify!($switch));
                })*
            };
        }
        set! {
            values: page_size, capacity, eviction, queue, max_running, chunk, capture, window,
                state_slots, draft_tokens, dcp;
            switches: mixed, int8_checkpoints, unified, remote_prefill
        }
        settings.overlap &= !self.no_overlap;
        settings.cache &= !self.no_cache;
        settings.checks.audit_every = self.audit_every.or(settings.checks.audit_every);
        keys
    }
}
