//! `batchloom eplb`: plans and scores placements of MoE experts.

mod array;
mod read;
mod score;
mod write;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use batchloom_eplb::{Error, Gpu, Load, Placement, Topology};
use tracing::warn;

use self::{score::Score, write::Engine};
use crate::{
    Verdict, input,
    output::{self, Format},
    size,
};

#[derive(Debug, clap::Subcommand)]
#[command(after_help = "Examples:
  batchloom eplb plan load.pt --slots 288 --gpus 32 --nodes 4 --out placement.json
  batchloom eplb score load.pt --slots 288 --gpus 32 --nodes 4 --placement placement.json")]
pub(crate) enum Command {
    /// Place the experts for a recorded load, moving few of them if --previous is given
    Plan {
        #[command(flatten)]
        common: Common,
        /// The most copies of weights to move: a number, or a share of the slots such as 5%
        #[arg(long, value_name = "N|P%", value_parser = Budget::parse, allow_hyphen_values = true)]
        max_moves: Option<Budget>,
        /// Where to write the placement: .json for SGLang, .npz for vLLM
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Measure how well a placement balances a load
    Score {
        #[command(flatten)]
        common: Common,
        /// A .json, .pt or .npz placement, or `trivial`
        #[arg(long, value_name = "FILE")]
        placement: PathBuf,
    },
}

#[derive(Debug, clap::Args)]
pub(crate) struct Common {
    /// Counts per layer and expert: SGLang's .pt dump, or JSON with `logical_count`
    load: PathBuf,
    /// Slots in a layer over all GPUs: the experts plus the redundant ones
    #[arg(long, value_name = "N")]
    slots: usize,
    /// GPUs that share the experts, dead ones included
    #[arg(long, value_name = "N")]
    gpus: usize,
    /// Nodes, which the GPUs fill in order
    #[arg(long, value_name = "N")]
    nodes: usize,
    /// Expert groups, each to be kept inside one node; 0 for no such rule
    #[arg(long, value_name = "N", default_value_t = 0)]
    groups: usize,
    /// A GPU that has been lost, counted from 0; may be repeated
    #[arg(long, value_name = "N", value_delimiter = ',')]
    dead_gpu: Vec<u32>,
    /// The running placement: a file, `trivial` or `none`
    #[arg(long, value_name = "FILE", default_value = "none")]
    previous: PathBuf,
    /// Write a page that draws each GPU's load before and after
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Budget {
    Moves(u64),
    /// Of the slots in layers with load.
    Percent(f64),
}

impl Budget {
    fn parse(text: &str) -> Result<Self, String> {
        let Some(number) = text.strip_suffix('%') else {
            return size::parse(text).map(Self::Moves);
        };
        let percent = number.trim().parse().ok().filter(|percent| (0.0..=100.0).contains(percent));
        percent.map(Self::Percent).ok_or_else(|| "expected a share from 0% to 100%".into())
    }

    fn moves(self, slots: usize) -> usize {
        match self {
            Self::Moves(moves) => usize::try_from(moves).unwrap_or(usize::MAX),
            // The margin keeps a product that should be whole from rounding down.
            Self::Percent(percent) => (percent * slots as f64 / 100.0 + 1e-9) as usize,
        }
    }
}

impl Common {
    fn dead(&self) -> Vec<Gpu> {
        self.dead_gpu.iter().copied().map(Gpu).collect()
    }

    fn topology(&self) -> Result<Topology> {
        let topology = Topology::new(self.slots, self.gpus, self.nodes)?.with_dead(self.dead())?;
        Ok(if self.groups == 0 { topology } else { topology.with_groups(self.groups)? })
    }

    fn read(&self, topology: &Topology) -> Result<(Load, Option<Placement>)> {
        let load = read::load(&self.load)?;
        topology.check_fit(load.experts())?;
        if load.busy_layers().next().is_none() {
            warn!(
                "every count in {} is zero, so there is nothing to balance",
                input::name(&self.load)
            );
        }
        let previous = (self.previous != Path::new("none"))
            .then(|| read::placement(&self.previous, &load, topology, &[]));
        let previous = previous.transpose()?;
        Ok((load, previous))
    }

    fn write_page(&self, score: &Score<'_>) -> Result<()> {
        self.html.iter().try_for_each(|path| score.write_page(path, &input::name(&self.load)))
    }
}

pub(crate) fn run(command: Command, format: Format) -> Result<Verdict> {
    match command {
        Command::Plan { common, max_moves, out } => {
            // A new plan may replace the previous one, but the page may not.
            output::check_files(common.html.iter().chain([&out]), [&common.load])?;
            output::check_files(&common.html, [&common.previous])?;
            plan(&common, max_moves, &out, format)
        }
        Command::Score { common, placement } => {
            output::check_files(&common.html, [&common.load, &common.previous, &placement])?;
            score(&common, &placement, format)
        }
    }
}

fn plan(args: &Common, budget: Option<Budget>, out: &Path, format: Format) -> Result<Verdict> {
    let topology = args.topology()?;
    let engine = Engine::of(out, &topology)?;
    let (load, previous) = args.read(&topology)?;
    let placement = if let Some(previous) = &previous {
        let slots = load.busy_layers().count() * topology.slots();
        let max_moves = budget.map(|budget| budget.moves(slots));
        batchloom_eplb::replan(&load, &topology, previous, max_moves).context("cannot replan")?
    } else {
        if budget.is_some() {
            warn!("--max-moves has no effect: without --previous, nothing is moved");
        }
        batchloom_eplb::plan(&load, &topology)?
    };
    let mut score = Score::new(&load, &placement, previous)?;
    score.server_flags = engine.flags(out, &placement);
    if score.after.spilled > 0 {
        let cause = match budget {
            Some(_) if !topology.has_dead() => "--max-moves is too low to bring them back",
            _ => "their nodes are short of slots",
        };
        warn!("{} experts are outside their group's node: {cause}", score.after.spilled);
    }
    // The placement comes last, so that a failed command leaves the old one alone.
    args.write_page(&score)?;
    engine.write(out, &placement, &load)?;
    score.print(format)?;
    Ok(Verdict::Clean)
}

fn score(args: &Common, path: &Path, format: Format) -> Result<Verdict> {
    let topology = args.topology()?;
    let (load, previous) = args.read(&topology)?;
    let placement = match read::placement(path, &load, &topology, &args.dead()) {
        Err(error) if matches!(error.downcast_ref(), Some(Error::Unserved { .. })) => {
            output::note(format_args!("{error:#}"));
            return Ok(Verdict::Finding);
        }
        result => result?,
    };
    let score = Score::new(&load, &placement, previous)?;
    args.write_page(&score)?;
    score.print(format)?;
    if score.after.spilled > 0 && !placement.topology().has_dead() {
        output::note(format_args!(
            "{} experts are outside their group's node",
            score.after.spilled
        ));
        return Ok(Verdict::Finding);
    }
    Ok(Verdict::Clean)
}
