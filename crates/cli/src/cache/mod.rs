//! `batchloom cache`: what the prefix cache alone would hit, by capacity and eviction policy.

mod optimal;
mod prompts;
mod serve;

use std::{
    num::NonZero,
    path::PathBuf,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use batchloom_pool_alloc::{PageCount, PageSize};
use batchloom_prefix_cache::{Eviction, UnknownEviction};
use indicatif::ProgressBar;
use serde::Serialize;

use self::prompts::Prompts;
use crate::{
    Verdict,
    html::{Axis, Marks, Page, Scale, Series},
    output::{self, Format, grouped},
    size,
    trace::TraceArgs,
};

/// Each run holds a cache of its own, so more of them at once would mostly cost memory.
const MAX_THREADS: usize = 8;

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Example:\n  batchloom cache trace.jsonl --capacity 1M,4M --eviction adaptive,optimal --html hits.html"
)]
pub(crate) struct Args {
    #[command(flatten)]
    trace: TraceArgs,
    /// Tokens in a page
    #[arg(long, value_name = "TOKENS", default_value = "64", value_parser = size::parse_page_size)]
    page_size: PageSize,
    /// Pool sizes in tokens
    #[arg(long, value_name = "A,B,..", value_delimiter = ',', value_parser = size::parse)]
    #[arg(default_value = "256K,1M,4M,16M,64M")]
    capacity: Vec<u64>,
    /// Eviction policies; `optimal` is the bound that knowing the future gives
    #[arg(long, value_name = "X,Y,..", value_delimiter = ',', value_parser = Policy::parse)]
    #[arg(default_value = "lru,adaptive,optimal")]
    eviction: Vec<Policy>,
    /// Also write a page that plots hit rate against capacity
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Policy {
    Online(Eviction),
    Optimal,
}

impl Policy {
    fn name(self) -> &'static str {
        match self {
            Self::Online(eviction) => eviction.name(),
            Self::Optimal => "optimal",
        }
    }

    fn parse(name: &str) -> Result<Self, String> {
        if name == Self::Optimal.name() {
            return Ok(Self::Optimal);
        }
        name.parse().map(Self::Online).map_err(|error: UnknownEviction| format!("{error}, optimal"))
    }
}

/// What one pass over the prompts gave.
#[derive(Debug, Default)]
struct Tally {
    hit_tokens: u64,
    cpu: Duration,
}

#[derive(Debug, Serialize)]
struct Row {
    page_size: u32,
    capacity: u64,
    eviction: &'static str,
    requests: usize,
    /// Prompts larger than the pool. They count as misses, and leave the cache as it was.
    too_large: usize,
    prompt_tokens: u64,
    hit_tokens: u64,
    hit_rate: f64,
    us_per_request: f64,
}

pub(crate) fn run(args: Args, format: Format) -> Result<Verdict> {
    let page = args.page_size;
    for &capacity in &args.capacity {
        let fits = capacity >= page.get().into();
        ensure!(fits, "--capacity {capacity} is less than one page of --page-size {page}");
    }
    output::check_files(&args.html, &args.trace.trace)?;
    let trace = args.trace.load()?;
    let prompts = Prompts::new(&trace)?;
    let policies = |&capacity| args.eviction.iter().map(move |&policy| (capacity, policy));
    let runs: Vec<_> = args.capacity.iter().flat_map(policies).collect();

    let progress = ProgressBar::new((runs.len() * prompts.count()) as u64);
    let rows = in_parallel(&runs, |&(capacity, policy)| {
        measure(&prompts, page, capacity, policy, &progress)
    });
    progress.finish_and_clear();
    let rows = rows.into_iter().collect::<Result<Vec<_>>>()?;

    if let Some(path) = &args.html {
        report_page(&trace.name, &args.eviction, &rows)?.write(path)?;
    }
    match format {
        Format::Json => rows.iter().try_for_each(output::print_json)?,
        Format::Table => print_table(&trace.name, &rows)?,
    }
    Ok(Verdict::Clean)
}

fn in_parallel<J: Sync, T: Send + Sync>(jobs: &[J], work: impl Fn(&J) -> T + Sync) -> Vec<T> {
    let results: Vec<_> = jobs.iter().map(|_| OnceLock::new()).collect();
    let next = AtomicUsize::new(0);
    let take_jobs = || {
        while let index = next.fetch_add(1, Ordering::Relaxed)
            && index < jobs.len()
        {
            results[index].get_or_init(|| work(&jobs[index]));
        }
    };
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    thread::scope(|scope| {
        for _ in 1..cores.min(jobs.len()).min(MAX_THREADS) {
            scope.spawn(take_jobs);
        }
        take_jobs();
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

fn measure(
    prompts: &Prompts<'_>,
    page: PageSize,
    capacity: u64,
    policy: Policy,
    progress: &ProgressBar,
) -> Result<Row> {
    // Memory would run out long before a trace used every page id.
    let pages = PageCount(u32::try_from(capacity / u64::from(page.get())).unwrap_or(u32::MAX));
    let all = 0..prompts.count();
    let fitting: Vec<_> =
        all.clone().filter(|&index| page.pages_for(prompts.len(index)) <= pages).collect();
    let tally = match policy {
        Policy::Online(eviction) => serve::all(prompts, &fitting, page, pages, eviction, progress)?,
        Policy::Optimal => optimal::bound(prompts, &fitting, page, pages, progress),
    };
    let too_large = prompts.count() - fitting.len();
    progress.inc(too_large as u64);
    let prompt_tokens: u64 = all.map(|index| u64::from(prompts.len(index).0)).sum();
    Ok(Row {
        page_size: page.get(),
        capacity,
        eviction: policy.name(),
        requests: prompts.count(),
        too_large,
        prompt_tokens,
        hit_tokens: tally.hit_tokens,
        hit_rate: tally.hit_tokens as f64 / prompt_tokens.max(1) as f64,
        us_per_request: tally.cpu.as_nanos() as f64 / 1000.0 / fitting.len().max(1) as f64,
    })
}

fn summary(trace: &str, row: &Row) -> String {
    let (requests, tokens) = (grouped(row.requests as u64), grouped(row.prompt_tokens));
    format!("{trace}: {requests} requests, {tokens} prompt tokens, pages of {}", row.page_size)
}

const TOO_LARGE: &str = "Prompts too large for the pool count as misses.";
const HEADER: [&str; 6] =
    ["capacity", "eviction", "hit tokens", "hit rate", "too large", "µs a request"];

fn cells(row: &Row) -> Vec<String> {
    vec![
        size::show(row.capacity),
        row.eviction.into(),
        grouped(row.hit_tokens),
        format!("{:.2}%", row.hit_rate * 100.0),
        grouped(row.too_large as u64),
        format!("{:.2}", row.us_per_request),
    ]
}

fn print_table(trace: &str, rows: &[Row]) -> Result<()> {
    output::print(summary(trace, &rows[0]))?;
    output::print_table(&HEADER, rows.iter().map(cells))?;
    if rows.iter().any(|row| row.too_large > 0) {
        output::print(TOO_LARGE)?;
    }
    Ok(())
}

fn report_page(trace: &str, policies: &[Policy], rows: &[Row]) -> Result<Page> {
    let line = |policy: &Policy| {
        let mut rows: Vec<_> = rows.iter().filter(|row| row.eviction == policy.name()).collect();
        rows.sort_by_key(|row| row.capacity);
        Series::new(policy.name(), rows.iter().map(|row| (row.capacity as f64, row.hit_rate)))
    };
    let capacity = Axis { label: "capacity in tokens", scale: Scale::Sizes };
    let hit_rate = Axis { label: "prompt tokens hit", scale: Scale::Percent };
    let mut page = Page::new("Prefix cache hits by capacity");
    page.paragraph(&summary(trace, &rows[0]))
        .chart(Marks::Lines, capacity, hit_rate, &Vec::from_iter(policies.iter().map(line)))?
        .table(&HEADER, rows.iter().map(cells));
    if rows.iter().any(|row| row.too_large > 0) {
        page.paragraph(TOO_LARGE);
    }
    Ok(page)
}
