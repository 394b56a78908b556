//! The command: answers prompts with a real model.

mod output;
mod prompts;

use std::{io, num::NonZeroUsize, path::PathBuf, process::ExitCode, time::Instant};

use anyhow::{Context, Result, ensure};
use batchloom_engine::{Checkpoint, Files, Sampler, Server, Tokenizer, cpu_settings};
use batchloom_runtime::{
    Capture, Rebalancing, Request, RequestId, RuntimeError, Settings, pool_alloc::TokenCount,
};
use clap::Parser;
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    fmt,
    prelude::*,
};

use crate::output::Printer;

/// Answers prompts with a Llama-shaped or Granite MoE model, in float32 on the CPU.
#[derive(Debug, Parser)]
#[command(name = "engine", allow_negative_numbers = true)]
struct Args {
    /// Questions. Each is a chat of its own, and all run at once.
    #[arg(required_unless_present = "input", conflicts_with = "input")]
    prompts: Vec<String>,
    /// JSON Lines with `text`, `messages` or `input_ids`. `-` is standard input.
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// Continues the prompts as plain text, without the chat template.
    #[arg(long, conflicts_with = "input")]
    raw: bool,
    /// A model on the Hugging Face hub, or a folder.
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// A branch, tag or commit on the hub.
    #[arg(long)]
    revision: Option<String>,

    /// The most tokens in a reply.
    #[arg(long, default_value_t = 256, value_name = "N")]
    max_new_tokens: u32,
    /// 0 is greedy.
    #[arg(long, default_value_t = 0.0)]
    temperature: f32,
    /// The first prompt's seed. Each further one takes the next.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Goes on past the end-of-sequence token.
    #[arg(long)]
    ignore_eos: bool,

    /// Prints one object for each reply, in the form of SGLang's responses.
    #[arg(long)]
    json: bool,
    /// Adds `meta_info.routed_experts`.
    #[arg(long, requires = "json")]
    routed_experts: bool,
    /// Adds `meta_info.hidden_states`: the inputs of these layers, and the final state.
    #[arg(long, requires = "json", value_delimiter = ',', value_name = "A,B,..")]
    hidden_layers: Vec<usize>,

    /// Tokens in a KV page.
    #[arg(long, default_value_t = cpu_settings().page_size, value_name = "N")]
    page_size: u32,
    /// The most KV tokens. The pool is smaller if memory is short.
    #[arg(long, default_value_t = cpu_settings().capacity.unwrap_or(0), value_name = "N")]
    capacity: u32,
    /// Prompt tokens in one step.
    #[arg(long, default_value_t = cpu_settings().chunk, value_name = "N")]
    chunk: u32,
    /// Plans a step only after the last has been committed.
    #[arg(long)]
    no_overlap: bool,
    /// Shares no prefixes.
    #[arg(long)]
    no_cache: bool,
    /// Pretend GPUs that hold the experts.
    #[arg(long, default_value_t = 4, value_name = "N")]
    gpus: u16,
    /// Steps between rebalances of the experts. 0 turns them off.
    #[arg(long, default_value_t = 50, value_name = "N")]
    rebalance_every: usize,
}

impl Args {
    fn settings(&self, checkpoint: &Checkpoint) -> Result<Settings> {
        let has_experts = checkpoint.has_experts();
        ensure!(has_experts || !self.routed_experts, "{} routes to no experts", self.model);
        let interval = NonZeroUsize::new(self.rebalance_every).filter(|_| has_experts);
        Ok(Settings {
            page_size: self.page_size,
            capacity: Some(self.capacity),
            chunk: self.chunk,
            overlap: !self.no_overlap,
            cache: !self.no_cache,
            capture: self.routed_experts.then_some(Capture::Experts),
            hidden_layers: self.hidden_layers.clone(),
            eplb: interval.map(|interval_passes| Rebalancing { interval_passes, ..<_>::default() }),
            ..cpu_settings()
        })
    }
}

fn run(args: &Args) -> Result<()> {
    let prompts = match &args.input {
        Some(path) => prompts::read(path)?,
        None => prompts::from_arguments(&args.prompts, args.raw),
    };
    let files = Files::new(&args.model, args.revision.as_deref())?;
    let checkpoint = Checkpoint::open(&files)?;
    let settings = args.settings(&checkpoint)?;
    let tokenizer = Tokenizer::load(&files)?;

    // Before the weights are loaded, so that a bad prompt costs no waiting.
    let request = |id: u64, prompt: &prompts::Prompt| -> Result<_> {
        let max_new_tokens = prompt.max_new_tokens.unwrap_or(args.max_new_tokens);
        let request = Request {
            stop_tokens: if args.ignore_eos { Vec::new() } else { checkpoint.end_tokens() },
            stream: !args.json,
            rows_from: args.routed_experts.then_some(TokenCount(0)),
            hidden_from: (!args.hidden_layers.is_empty()).then_some(TokenCount(0)),
            ..Request::new(RequestId(id), prompt.tokens(&tokenizer)?, max_new_tokens)
        };
        let seed = prompt.seed.unwrap_or(args.seed.wrapping_add(id));
        Ok((request, Sampler::new(prompt.temperature.unwrap_or(args.temperature), seed)?))
    };
    let requests = (0..).zip(&prompts).map(|(id, it)| request(id, it).context(it.origin.clone()));
    let requests = requests.collect::<Result<Vec<_>>>()?;

    let mut server = checkpoint.start(&settings, args.gpus.into())?;
    let started = Instant::now();
    for ((request, sampler), prompt) in requests.into_iter().zip(&prompts) {
        server.submit(request, sampler).context(prompt.origin.clone())?;
    }
    serve(&mut server, Printer::new(&tokenizer, prompts.len(), args.json))?;
    eprintln!("{}", output::summary(&server, started.elapsed()));
    Ok(())
}

fn serve(server: &mut Server, mut printer: Printer<'_>) -> Result<()> {
    let watchdog = server.pauser();
    loop {
        let is_working = server.step()?;
        server.take_tokens().try_for_each(|(request, token)| printer.token(request, token))?;
        while let Some(reply) = server.take_reply() {
            printer.reply(reply)?;
        }
        // A reader that stops reading, such as a pager, is not a hang of ours.
        let _writing = watchdog.pause();
        printer.flush(&mut io::stdout().lock())?;
        if !is_working {
            return Ok(());
        }
    }
}

fn main() -> ExitCode {
    // The hub's client logs errors that it then recovers from, so only our own logs are shown.
    let logs = fmt::layer().with_writer(io::stderr).with_ansi(false).without_time();
    let ours = Targets::new().with_target("batchloom", LevelFilter::WARN);
    tracing_subscriber::registry().with(logs).with(ours).init();
    let Err(error) = run(&Args::parse()) else { return ExitCode::SUCCESS };
    if error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {error:#}");
    ExitCode::from(if error.is::<RuntimeError>() { 1 } else { 2 })
}
