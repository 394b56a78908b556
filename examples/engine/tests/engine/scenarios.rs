//! Runs a set of references under each kind of scheduling, and checks that each kind took place.

use std::{num::NonZeroUsize, time::Instant};

use anyhow::{Context, Result, ensure};
use batchloom_engine::{Checkpoint, Counters, Files, Sampler, Server, cpu_settings};
use batchloom_runtime::{
    Capture, Rebalancing, Request, RequestId, Settings, Stats,
    batch_policy::{self, Field},
    pool_alloc::TokenCount,
};

use crate::references::{Agreement, Case, References};

const GPUS: usize = 4;

/// One server, and what has happened on it.
struct Run<'a> {
    references: &'a References,
    server: Server,
    settings: Settings,
    agreement: Agreement,
    largest_batch: u32,
    rebalances: u32,
    steps_that_moved_experts: u32,
}

impl Run<'_> {
    /// Submits all of `cases` at once, compares the replies, and returns each one's prefix hit.
    fn serve(&mut self, cases: &[&Case]) -> Result<Vec<usize>> {
        let hidden_from = |case| {
            let from = self.references.hidden_from(case);
            from.filter(|_| !self.settings.hidden_layers.is_empty())
        };
        for (id, &case) in (0..).zip(cases) {
            let request = Request {
                rows_from: self.settings.capture.map(|_| TokenCount(0)),
                hidden_from: hidden_from(case).map(|from| TokenCount(from as u32)),
                ..Request::new(RequestId(id), case.prompt_ids.clone(), case.output_ids.len() as u32)
            };
            self.server.submit(request, Sampler::default()).context(case.id.clone())?;
        }
        let mut written = self.counters().slots_written;
        while self.server.step()? {
            self.largest_batch =
                self.largest_batch.max(self.server.runtime().figures().batch_requests);
            self.rebalances += u32::from(self.server.take_rebalance().is_some());
            self.steps_that_moved_experts += u32::from(self.counters().slots_written > written);
            written = self.counters().slots_written;
        }
        let mut hits = vec![0; cases.len()];
        for _ in cases {
            let reply = self.server.take_reply().context("a request got no reply")?;
            let index = reply.completion.id.0 as usize;
            let (case, asked) = (cases[index], hidden_from(cases[index]).is_some());
            let compare = |agreement| {
                let taps = if asked { self.settings.hidden_layers.len() + 1 } else { 0 };
                ensure!(reply.completion.hidden.len() == taps, "hidden states are missing");
                let has_rows = reply.completion.rows.is_some();
                ensure!(has_rows == self.settings.capture.is_some(), "routed experts are missing");
                self.references.compare(case, &reply, agreement)
            };
            compare(&mut self.agreement).context(case.id.clone())?;
            hits[index] = reply.completion.hit_tokens.as_usize();
        }
        Ok(hits)
    }

    fn stats(&self) -> Stats {
        self.server.runtime().stats()
    }

    fn counters(&self) -> Counters {
        self.server.counters()
    }
}

struct Suite<'a> {
    references: &'a References,
    checkpoint: Checkpoint,
    cases: Vec<&'a Case>,
    /// The case with the most positions.
    longest: &'a Case,
    plain: Settings,
}

fn positions(case: &Case) -> u32 {
    (case.prompt_ids.len() + case.output_ids.len() - 1) as u32
}

pub(crate) fn run_all(references: &References) -> Result<()> {
    let checkpoint =
        Checkpoint::open(&Files::new(&references.model, references.revision.as_deref())?)?;
    let cases: Vec<_> = references.cases.iter().collect();
    let longest = cases.iter().max_by_key(|case| positions(case)).context("there are no cases")?;
    let plain = Settings {
        overlap: false,
        capture: checkpoint.has_experts().then_some(Capture::Experts),
        hidden_layers: references.hidden_layers(),
        ..cpu_settings()
    };
    eprintln!("{}: {} cases", references.model, cases.len());
    let suite = Suite { references, checkpoint, longest, cases, plain };
    for page_size in [1, 16] {
        suite.all_at_once(page_size)?;
        suite.prefix_hits(page_size)?;
        suite.retractions(page_size)?;
    }
    suite.small_chunks()?;
    suite.overlap()?;
    if suite.checkpoint.has_experts() { suite.rebalances() } else { Ok(()) }
}

impl Suite<'_> {
    /// `scenario` serves cases, fails unless its kind of scheduling took place, and describes that.
    fn run(
        &self,
        name: &str,
        settings: Settings,
        scenario: impl FnOnce(&mut Run<'_>) -> Result<String>,
    ) -> Result<()> {
        let mut run = Run {
            references: self.references,
            server: self.checkpoint.start(&settings, GPUS)?,
            settings,
            agreement: Agreement::default(),
            largest_batch: 0,
            rebalances: 0,
            steps_that_moved_experts: 0,
        };
        let name = format!("{name}, pages of {}", run.settings.page_size);
        let started = Instant::now();
        let happened = scenario(&mut run).context(name.clone())?;
        let Stats { audits, violations, .. } = run.stats();
        ensure!(audits > 0 && violations == 0, "{name}: {audits} audits, {violations} violations");

        let Agreement { logit_error, hidden_error, expert_sets, ties } = run.agreement;
        let hidden = hidden_error.map(|error| format!(", hidden states within {error:.0e}"));
        let experts = (expert_sets > 0).then(|| format!(", {expert_sets} expert sets equal"));
        let rest: String = hidden.into_iter().chain(experts).collect();
        let seconds = started.elapsed().as_secs();
        eprintln!("  {name}: {happened}; top logits within {logit_error:.0e}{rest} ({seconds} s)");
        ties.iter().for_each(|tie| eprintln!("    router tie in {tie}"));
        Ok(())
    }

    fn all_at_once(&self, page_size: u32) -> Result<()> {
        let count = self.cases.len() as u32;
        let settings =
            Settings { page_size, cache: false, max_running: count, ..self.plain.clone() };
        self.run("all at once", settings, |run| {
            run.serve(&self.cases)?;
            ensure!(run.largest_batch == count, "at most {} ran together", run.largest_batch);
            Ok(format!("{count} in a batch"))
        })
    }

    /// Later turns wait for the second round, in which they can hit the tokens of earlier replies.
    fn prefix_hits(&self, page_size: u32) -> Result<()> {
        let follows = |case: &Case, earlier: &Case| {
            case.prompt_ids.starts_with(&[&earlier.prompt_ids, &earlier.output_ids[..1]].concat())
        };
        let (later, first): (Vec<_>, Vec<_>) =
            self.cases.iter().partition(|case| self.cases.iter().any(|it| follows(case, it)));
        let settings = Settings { page_size, hidden_layers: Vec::new(), ..self.plain.clone() };
        self.run("prefix hits", settings, |run| {
            run.serve(&first)?;
            let hits = run.serve(&[&first[..], &later].concat())?;
            for (case, hit) in first.iter().zip(hits) {
                let most = (case.prompt_ids.len() - 1) / page_size as usize * page_size as usize;
                ensure!(hit == most, "{} was repeated, and hit {hit} tokens of {most}", case.id);
            }
            Ok(format!(
                "{} of {} prompt tokens hit",
                run.stats().hit_tokens,
                run.stats().prompt_tokens
            ))
        })
    }

    /// Admission keeps nothing back for output. Two copies of the longest case come first, in a
    /// pool that takes both of their prompts but is a page short of their outputs.
    fn retractions(&self, page_size: u32) -> Result<()> {
        let shared = (self.longest.prompt_ids.len() as u32 - 1) / page_size;
        let pages = 2 * positions(self.longest).div_ceil(page_size) - shared - 1;
        let settings = Settings {
            page_size,
            capacity: Some(pages * page_size),
            conservativeness: 0.0,
            overlap: true,
            ..self.plain.clone()
        };
        self.run("a small pool", settings, |run| {
            run.serve(&[&[self.longest][..], &[self.longest], &self.cases].concat())?;
            ensure!(run.stats().retractions > 0, "nothing was retracted");
            Ok(format!("{} retractions", run.stats().retractions))
        })
    }

    fn small_chunks(&self) -> Result<()> {
        let chunk = (self.longest.prompt_ids.len() as u32 / 2).clamp(1, 13);
        let settings = Settings { chunk, mixed: true, ..self.plain.clone() };
        self.run(&format!("chunks of {chunk} among decodes"), settings, |run| {
            run.serve(&self.cases)?;
            ensure!(run.counters().chunks > 0, "no prompt was split");
            Ok(format!("{} chunks", run.counters().chunks))
        })
    }

    fn overlap(&self) -> Result<()> {
        let bucket = self.cases.len() as u32 + 1;
        let graphs = batch_policy::Settings::new().with(Field::CudaGraphBs, vec![bucket]);
        let settings =
            Settings { overlap: true, max_running: bucket, graphs, ..self.plain.clone() };
        self.run("overlap and padding", settings, |run| {
            run.serve(&self.cases)?;
            let Counters { overlapped_decodes, padding_tokens, .. } = run.counters();
            ensure!(overlapped_decodes > 0 && padding_tokens > 0, "{:?}", run.counters());
            Ok(format!(
                "{overlapped_decodes} overlapped decodes, {padding_tokens} tokens of padding"
            ))
        })
    }

    fn rebalances(&self) -> Result<()> {
        let layers = self.references.tensors[&format!("{}.experts", self.longest.id)].dim(1)?;
        let eplb = Rebalancing {
            interval_passes: NonZeroUsize::new(3).context("3 is not 0")?,
            chunk_layers: NonZeroUsize::new(layers.div_ceil(4)),
            ..Rebalancing::default()
        };
        self.run(
            "live rebalances",
            Settings { eplb: Some(eplb), overlap: true, ..self.plain.clone() },
            |run| {
                run.serve(&self.cases)?;
                let (rebalances, steps) = (run.rebalances, run.steps_that_moved_experts);
                let happened = format!(
                    "{rebalances} rebalances wrote {} slots in {steps} steps",
                    run.counters().slots_written
                );
                ensure!(rebalances > 1 && steps > rebalances, "only {happened}");
                Ok(happened)
            },
        )
    }
}
