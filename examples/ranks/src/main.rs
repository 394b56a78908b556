//! One engine in each MPI process. Only requests, load counts and expert weights cross between them:
//! each rank plans its batches and its placements alone, and all come out the same.

mod link;
mod weights;
mod worker;

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use batchloom_runtime::{
    Bootstrap, Engine, Progress, Rebalancing, Request, RequestId, Settings, WorkerOptions,
    eplb::{Collective, Gpu, Placement, Topology},
    sim::expected_output,
};
use clap::{Parser, ValueEnum};
use mpi::{Threading, traits::Communicator};

use crate::{link::Live, worker::Worker};

const LAYERS: usize = 4;
const SLOTS_PER_RANK: usize = 12;
const REQUESTS: u32 = 160;
const REPLY_TOKENS: u32 = 24;
/// The last rank is marked dead before this request arrives.
const LOSS_AT: u32 = 90;

/// Serves generated requests on every rank, and checks that the ranks stay in step.
#[derive(Debug, Parser)]
struct Args {
    /// Break something, to see a check fail
    #[arg(long)]
    fault: Option<Fault>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Fault {
    /// One rank gets a different prompt
    Prompt,
    /// The ranks plan from their own counts
    NoSum,
    /// A bit of the weights flips in transit
    Bytes,
}

/// One of four system prompts, and a question of its own.
fn prompt(id: u32) -> Vec<u32> {
    (0..32).map(|position| id % 4 + position).chain((0..5 + id % 23).map(|_| 1000 + id)).collect()
}

fn start(rank: Gpu, ranks: usize, fault: Option<Fault>) -> Result<Engine<Worker>> {
    let interval_passes = NonZeroUsize::new(30).context("the interval is zero")?;
    let settings = Settings {
        page_size: 4,
        // Small enough to evict.
        capacity: Some(1024),
        chunk: 32,
        mixed: true,
        eplb: Some(Rebalancing { interval_passes, planning_passes: 3, ..Rebalancing::default() }),
        worker: WorkerOptions { rank: rank.0, ..WorkerOptions::default() },
        ..Settings::default()
    };
    // Few enough experts that they still fit after the loss, with some replicas.
    let experts = (ranks - 1) * (SLOTS_PER_RANK - 1);
    let topology = Topology::new(ranks * SLOTS_PER_RANK, ranks, 1)?;
    let placement = Placement::trivial(&topology, LAYERS, experts)?;
    let bootstrap = Bootstrap::new(&settings);
    let bootstrap = if fault == Some(Fault::NoSum) { bootstrap } else { bootstrap.ranks(Live) };
    Ok(bootstrap.start(|_, _| Ok(Worker::load(placement, rank, fault)))?)
}

fn step(engine: &mut Engine<Worker>, rank: Gpu) -> Result<Progress> {
    let progress = engine.step()?;
    while let Some(done) = engine.runtime_mut().take_completion() {
        let expected = expected_output(&prompt(done.id.0 as u32), None).take(REPLY_TOKENS as usize);
        ensure!(expected.eq(done.output), "request {} has the wrong output", done.id);
    }
    if let Some(report) = engine.take_rebalance().filter(|_| rank == Gpu(0)) {
        let [before, after] = [report.before, report.after].map(|it| it.unwrap_or(1.0));
        let step = engine.runtime().stats().steps;
        println!("step {step}: balance {before:.2} -> {after:.2} in {} moves", report.moves);
    }
    Ok(progress)
}

fn serve(rank: Gpu, ranks: usize, fault: Option<Fault>) -> Result<()> {
    ensure!(ranks >= 2, "one rank will be lost, so start at least 2: mpirun -n 4 batchloom-ranks");
    let (mut engine, lost) = (start(rank, ranks, fault)?, Gpu(ranks as u32 - 1));
    for id in 0..REQUESTS {
        if id == LOSS_AT {
            Live.regroup(rank != lost);
            if rank == lost {
                return Ok(());
            }
            engine.set_dead([lost])?;
        }
        // Only the first rank has clients.
        let mut tokens = if rank == Gpu(0) { prompt(id) } else { Vec::new() };
        Live.broadcast(&mut tokens);
        tokens[0] += u32::from(fault == Some(Fault::Prompt) && rank == lost);
        engine.submit(Request::new(RequestId(id.into()), tokens, REPLY_TOKENS))?;
        step(&mut engine, rank)?;
    }
    while step(&mut engine, rank)? != Progress::Idle {}

    let (stats, Worker { weights, chunks, .. }) = (engine.runtime().stats(), engine.worker());
    let mut sums = [1, weights.received_bytes, weights.reloads];
    Live.sum(&mut sums).map_err(anyhow::Error::from_boxed)?;
    if let ([live, bytes, reloads], Gpu(0)) = (sums, rank) {
        println!("requests finished: {}", stats.finished);
        println!("batches equal on all ranks: {}", stats.steps);
        println!("chunks with equal plans and right bytes: {chunks}");
        println!("ranks left: {live}");
        println!("bytes that they received: {bytes}");
        println!("experts reloaded after the loss: {reloads}");
    }
    Ok(())
}

fn main() -> Result<()> {
    let Args { fault } = Args::parse();
    // The watchdog and the planner have threads, but only this one calls MPI.
    let (universe, _) =
        mpi::initialize_with_threading(Threading::Funneled).context("MPI has started already")?;
    let world = universe.world();
    if let Err(error) = serve(Gpu(world.rank() as u32), world.size() as usize, fault) {
        eprintln!("rank {}: {error:#}", world.rank());
        // The others may be waiting for this rank.
        world.abort(1);
    }
    Live.close();
    Ok(())
}
