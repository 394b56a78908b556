//! `batchloom policy`: default buckets, merging settings and validating them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use batchloom_batch_policy::{Failure, Field, Ladder, PolicyError, Reason, Settings, Stage, Value};
use clap::{Subcommand, ValueEnum};
use serde_json::json;

use crate::{
    Verdict, input,
    output::{self, Format},
};

const FILE_LIMIT_MIB: u64 = 16;
const LIMITS: [Field; 3] =
    [Field::MaxRunningRequests, Field::CudaGraphMaxBs, Field::TorchCompileMaxBs];
const STAGE_DEFAULTS: &str = "stage_defaults";
const OVERRIDES: &str = "overrides";

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  batchloom policy buckets 256
  batchloom policy validate limits.json")]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// List the default graph buckets up to a cap
    Buckets {
        /// The largest bucket; takes K and M
        #[arg(value_name = "N", allow_negative_numbers = true, value_parser = signed_size)]
        cap: i128,
        /// Which steps the buckets are for
        #[arg(long, value_enum, default_value_t = Steps::Decode)]
        ladder: Steps,
    },
    /// Lay an operator's overrides over a stage's defaults
    Merge {
        /// JSON with max_running_requests and, if wanted, cuda_graph_max_bs, torch_compile_max_bs,
        /// stage_defaults and overrides; - is standard input
        file: PathBuf,
    },
    /// Check that the request limit, buckets, caps and model buffers agree
    Validate {
        /// JSON with max_running_requests, disable_cuda_graph, cuda_graph_max_bs, cuda_graph_bs,
        /// enable_torch_compile, torch_compile_max_bs and model_buffer_bs; - is standard input
        file: PathBuf,
    },
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Steps {
    /// Decode steps, in requests
    Decode,
    /// Prefill steps, in tokens
    Prefill,
    /// Speculative decode steps, in requests
    Speculative,
}

/// Signed, because a cap below 1 is a finding with a rule id, not bad usage.
fn signed_size(text: &str) -> Result<i128> {
    let scaled = |(suffixes, shift)| Some((text.strip_suffix::<[char; 2]>(suffixes)?, shift));
    let (digits, shift) =
        [(['K', 'k'], 10), (['M', 'm'], 20)].into_iter().find_map(scaled).unwrap_or((text, 0));
    let count: i128 = digits.parse().context("expected a whole number, such as 256 or 8K")?;
    Ok(count.saturating_mul(1 << shift))
}

pub(crate) fn run(args: Args, format: Format) -> Result<Verdict> {
    match args.action {
        Action::Buckets { cap, ladder } => {
            let ladder = match ladder {
                Steps::Decode => Ladder::decode(cap),
                Steps::Prefill => Ladder::prefill(cap),
                Steps::Speculative => Ladder::speculative(cap),
            };
            print_output(ladder.map(|ladder| Value::from(&ladder)), format)
        }
        Action::Merge { file } => {
            let (stage, overrides) = stage_and_overrides(&read(&file)?)
                .with_context(|| format!("cannot merge {}", input::name(&file)))?;
            print_output(stage.merge(&overrides).map(Value::Map), format)
        }
        Action::Validate { file } => validate(&file, format),
    }
}

fn read(path: &Path) -> Result<Settings> {
    serde_json::from_str(&input::read_text(path, FILE_LIMIT_MIB)?)
        .with_context(|| format!("{} is not one JSON object of settings", input::name(path)))
}

fn stage_and_overrides(file: &Settings) -> Result<(Stage, Settings)> {
    let known = [&LIMITS.map(Field::key)[..], &[STAGE_DEFAULTS, OVERRIDES]].concat();
    if let Some((key, _)) = file.iter().find(|(key, _)| !known.contains(key)) {
        bail!("unknown key `{key}`; the keys are {}", known.join(", "));
    }
    let section = |key| match file.get(key) {
        None | Some(Value::Null) => Ok(Settings::new()),
        Some(Value::Map(settings)) => Ok(settings.clone()),
        Some(other) => bail!("`{key}` must be an object or null, but is {other}"),
    };
    let [max_running_requests, cuda_graph_max_bs, torch_compile_max_bs] =
        LIMITS.map(|field| file.get(field).cloned().unwrap_or_default());
    let defaults = section(STAGE_DEFAULTS)?;
    let stage = Stage { max_running_requests, cuda_graph_max_bs, torch_compile_max_bs, defaults };
    Ok((stage, section(OVERRIDES)?))
}

fn validate(path: &Path, format: Format) -> Result<Verdict> {
    let file = read(path)?;
    // What `policy merge --json` prints can be validated as it is.
    let settings = match file.get("output") {
        Some(Value::Map(merged)) if file.iter().count() == 1 => merged,
        _ => &file,
    };
    // An engine's other settings are welcome, but a misspelt limit must not pass unseen.
    let others = [
        Field::DisableCudaGraph,
        Field::CudaGraphBs,
        Field::EnableTorchCompile,
        Field::ModelBufferBs,
    ];
    let is_checked = |key: &&str| LIMITS.iter().chain(&others).any(|field| field.key() == *key);
    let unchecked: Vec<_> =
        settings.iter().map(|(key, _)| key).filter(|key| !is_checked(key)).collect();
    if !unchecked.is_empty() {
        tracing::warn!("no rule concerns these keys: {}", unchecked.join(", "));
    }

    let buffer = settings.get(Field::ModelBufferBs).cloned();
    let policy = match settings.validate(&input::name(path), buffer) {
        Ok(policy) => policy,
        Err(error) => return print_failures(error, format),
    };
    policy.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    let graphs = policy.ladder().map_or("graphs off".to_owned(), |ladder| {
        format!("largest bucket {}, graphs {}", ladder.top(), ladder.sizes().len())
    });
    match format {
        Format::Json => output::print_json(&json!({ "failed": [] }))?,
        Format::Table => output::print(format_args!(
            "valid: request limit {}, {graphs}",
            policy.max_running_requests()
        ))?,
    }
    Ok(Verdict::Clean)
}

fn print_output(result: Result<Value, PolicyError>, format: Format) -> Result<Verdict> {
    match (result, format) {
        (Err(error), _) => return print_failures(error, format),
        (Ok(value), Format::Json) => output::print_json(&json!({ "output": value }))?,
        (Ok(Value::Map(settings)), Format::Table) => {
            let width =
                settings.iter().map(|(key, _)| key.chars().count()).max().unwrap_or(0).min(40);
            for (key, value) in settings.iter() {
                output::print(format_args!("{key:width$}  {value}"))?;
            }
        }
        (Ok(value), Format::Table) => output::print(value)?,
    }
    Ok(Verdict::Clean)
}

fn print_failures(error: PolicyError, format: Format) -> Result<Verdict> {
    // A size past our own limit is input that we cannot judge, not a finding about the policy.
    if error.failures.iter().any(|failure| failure.reason == Reason::TooLarge) {
        return Err(error.into());
    }
    let rules: Vec<_> = error.failures.iter().map(Failure::rule).collect();
    let messages: Vec<_> = error.failures.iter().map(|failure| &failure.message).collect();
    match format {
        Format::Json => output::print_json(&json!({ "failed": rules, "messages": messages }))?,
        Format::Table => output::print(&error)?,
    }
    Ok(Verdict::Finding)
}
