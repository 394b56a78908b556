//! The `batchloom` command.

mod audit;
mod cache;
mod device;
mod eplb;
mod html;
mod input;
mod output;
mod policy;
mod replay;
mod size;
mod topk;
mod trace;

use std::{io, process::ExitCode};

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};

use crate::output::Format;

/// A replay's reads are scattered over its heap, and this allocator puts that on huge pages.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const EXAMPLES: &str = "Examples:
  batchloom                                      replay the built-in chats
  batchloom replay trace.jsonl --capacity 1M     replay your own trace
  batchloom cache trace.jsonl --capacity 1M,4M   see what more memory would buy";

/// The control plane of an LLM inference engine, run on traces and saved state.
#[derive(Debug, Parser)]
#[command(name = "batchloom", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    /// Print one JSON object per line instead of a table
    #[arg(long, global = true)]
    json: bool,
    /// Log more to standard error
    #[arg(long, short, global = true)]
    verbose: bool,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Serve a trace with a simulated model (the default command)
    Replay(Box<replay::Args>),
    /// Check who holds each page in a snapshot
    Audit(audit::Args),
    /// Plan and score placements of MoE experts
    #[command(subcommand)]
    Eplb(eplb::Command),
    /// Count a trace's prefix-cache hits at several capacities and eviction policies
    Cache(cache::Args),
    /// List graph buckets, and merge or validate batch limits
    Policy(policy::Args),
    Topk(topk::Args),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(batchloom completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
}

/// How a command that could read its input ended. Bad usage or input is an `Err`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Clean,
    /// A violation or an invalid policy was reported.
    Finding,
}

fn run(cli: Cli) -> anyhow::Result<Verdict> {
    let format = if cli.json { Format::Json } else { Format::Table };
    let command = cli.command.or_else(|| Cli::parse_from(["batchloom", "replay"]).command);
    match command.context("no command was given")? {
        Command::Replay(args) => replay::run(*args, format),
        Command::Audit(args) => audit::run(args, format),
        Command::Eplb(command) => eplb::run(command, format),
        Command::Cache(args) => cache::run(args, format),
        Command::Policy(args) => policy::run(args, format),
        Command::Topk(args) => topk::run(args, format),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "batchloom", &mut script);
            output::print(String::from_utf8(script)?).map(|()| Verdict::Clean)
        }
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(if cli.verbose { tracing::Level::DEBUG } else { tracing::Level::WARN })
        .log_internal_errors(false)
        .with_target(false)
        .without_time()
        .init();
    match run(cli) {
        Ok(Verdict::Clean) => ExitCode::SUCCESS,
        Ok(Verdict::Finding) => ExitCode::from(1),
        Err(error) => {
            output::note(format_args!("error: {error:#}"));
            ExitCode::from(2)
        }
    }
}
