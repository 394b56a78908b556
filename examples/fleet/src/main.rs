//! Several runtimes behind Dynamo's index, which knows them only by their KV events.

mod index;
#[cfg(test)]
mod tests;
mod trace;
mod worker;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use batchloom_kv_events::Form;
use batchloom_runtime::{Request, RequestId, Settings, Stats, prefix_cache::Namespace};
use clap::Parser;

use crate::{index::Index, trace::Line, worker::Worker};

/// A token to compute weighs as much as this many of a worker's open requests.
const OVERLAP_WEIGHT: u64 = 16;
/// A worker with more than this times the mean number of requests is passed over.
const MOST_OVER_MEAN: f64 = 1.1;

/// Serves a trace on a simulated fleet twice: by round-robin, and by Dynamo's index.
#[derive(Debug, Parser)]
struct Args {
    /// Requests with Mooncake's fields, as JSON Lines [default: generated chats]
    trace: Option<PathBuf>,
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=1024))]
    workers: u16,
    /// KV tokens on each worker
    #[arg(long, default_value_t = 1 << 20)]
    capacity: u32,
}

#[derive(Debug, Clone, Copy)]
enum Routing {
    RoundRobin,
    ByIndex,
}

/// Returns each worker's totals.
fn serve(args: &Args, trace: &[Line], routing: Routing) -> Result<Vec<Stats>> {
    let settings = Settings { capacity: Some(args.capacity), ..Settings::default() };
    let start = |_| Worker::start(&settings, Form::Map);
    let mut workers = (0..args.workers).map(start).collect::<Result<Vec<_>>>()?;
    let mut index = Index::new(settings.page_size, workers.len());
    let run_until = |workers: &mut [Worker], index: &mut Index, time| {
        let mut workers = workers.iter_mut().enumerate();
        workers.try_for_each(|(id, it)| it.run_until(time, |payload| index.apply(id, payload)))
    };

    for (number, line) in trace.iter().enumerate() {
        run_until(&mut workers, &mut index, line.arrival())?;
        let prompt = line.prompt();
        let next_in_turn = number % workers.len();
        let chosen = match routing {
            Routing::RoundRobin => next_in_turn,
            Routing::ByIndex => {
                let overlaps = index.overlaps(&prompt, &Namespace::default());
                let cost = |&id: &usize| {
                    let uncached =
                        prompt.len() as u64 - u64::from(overlaps[id] * settings.page_size);
                    uncached * OVERLAP_WEIGHT + workers[id].open_tokens
                };
                // In light traffic, the first worker to cache a common prompt would get everything.
                let most = number as f64 / workers.len() as f64 * MOST_OVER_MEAN + 1.0;
                let has_room = |&id: &usize| workers[id].stats().submitted as f64 <= most;
                // Equal workers take turns.
                let ids = (next_in_turn..workers.len()).chain(0..next_in_turn);
                ids.filter(has_room).min_by_key(cost).unwrap_or(next_in_turn)
            }
        };
        let tokens = prompt.len() as u64;
        let request = Request::new(RequestId(number as u64), prompt, line.output_length);
        workers[chosen].submit(request, tokens);
    }
    run_until(&mut workers, &mut index, Duration::MAX)?;
    Ok(workers.iter().map(Worker::stats).collect())
}

fn total(fleet: &[Stats], figure: fn(&Stats) -> u64) -> u64 {
    fleet.iter().map(figure).sum()
}

/// The busiest worker's figure over the mean.
fn peak(fleet: &[Stats], figure: fn(&Stats) -> u64) -> f64 {
    let most = fleet.iter().map(figure).max().unwrap_or(0);
    (most * fleet.len() as u64) as f64 / total(fleet, figure).max(1) as f64
}

fn computed_tokens(stats: &Stats) -> u64 {
    stats.prefill_tokens + stats.output_tokens
}

fn main() -> Result<()> {
    let args = Args::parse();
    let trace = match &args.trace {
        Some(path) => {
            trace::read(path).with_context(|| format!("cannot read {}", path.display()))?
        }
        None => trace::chats(96, 6),
    };
    for (name, routing) in [("round-robin", Routing::RoundRobin), ("by index", Routing::ByIndex)] {
        let fleet = serve(&args, &trace, routing)?;
        println!(
            "{name}: {} finished, {} refused, {} of {} prompt tokens hit; the busiest worker has \
             {:.2}x the mean requests and {:.2}x the mean computed tokens",
            total(&fleet, |it| it.finished),
            total(&fleet, |it| it.refused),
            total(&fleet, |it| it.hit_tokens),
            total(&fleet, |it| it.prompt_tokens),
            peak(&fleet, |it| it.submitted),
            peak(&fleet, computed_tokens),
        );
    }
    Ok(())
}
