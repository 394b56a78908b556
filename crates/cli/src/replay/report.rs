//! The figures of a finished replay, for `--json`, the table and the page.

use batchloom_batch_policy::Ladder;
use batchloom_runtime::Stats;
use serde::Serialize;

use super::{
    drive::Replay,
    outcomes::{Outcome, Status},
    timeline::PoolUse,
};
use crate::output::grouped;

#[derive(Debug, Serialize)]
pub(super) struct Report {
    requests: usize,
    aborted: usize,
    #[serde(flatten)]
    stats: Stats,
    hit_rate: f64,
    output_digest: String,
    device: String,
    pools: Vec<PoolUse>,
    simulated_s: f64,
    simulated_tokens_per_s: f64,
    #[serde(flatten)]
    pub latencies: Latencies,
    control_us_per_step: f64,
    slowest_step_us: f64,
    pub padding: Option<Padding>,
    verified_rows: u64,
    experts: Option<Experts>,
}

/// Simulated, over the finished requests.
#[derive(Debug, Serialize)]
pub(super) struct Latencies {
    first_token_ms: Distribution,
    between_tokens_ms: Distribution,
    latency_ms: Distribution,
}

/// Sorted values, written as three percentiles.
#[derive(Debug)]
pub(super) struct Distribution(Vec<f64>);

const PERCENTILES: [(&str, f64); 3] = [("p50", 0.5), ("p90", 0.9), ("p99", 0.99)];

#[derive(Debug, Serialize)]
pub(super) struct Padding {
    graphs: usize,
    /// The share of decode entries that are padding under the ladder in use, and the fitted one.
    default: f64,
    fitted: f64,
    pub fitted_buckets: Vec<u32>,
}

/// Balances are means over the rebalances.
#[derive(Debug, Serialize)]
struct Experts {
    rebalances: usize,
    balance_before: f64,
    balance_after: f64,
    moves: usize,
}

impl Distribution {
    /// The nearest-rank quantile, if there are any values.
    pub(super) fn quantile(&self, share: f64) -> Option<f64> {
        self.0.get(((share * self.0.len() as f64).ceil() as usize).saturating_sub(1)).copied()
    }
}

impl Serialize for Distribution {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(PERCENTILES.map(|(name, share)| (name, self.quantile(share))))
    }
}

impl Latencies {
    pub(super) fn named(&self) -> [(&'static str, &Distribution); 3] {
        [
            ("first token", &self.first_token_ms),
            ("between tokens", &self.between_tokens_ms),
            ("whole request", &self.latency_ms),
        ]
    }
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

impl Report {
    /// `stopped` says that a finding has ended the replay early.
    pub(super) fn new(replay: &Replay<'_>, device: String, stopped: bool) -> Self {
        let Replay { engine, outcomes, records, .. } = replay;
        let mut stats = engine.runtime().stats();
        stats.violations = stats.violations.max(stopped.into());
        stats.refused = outcomes.with_status(Status::Refused).count() as u64;
        let distribution = |value: fn(&Outcome) -> Option<f64>| {
            let mut values: Vec<_> =
                outcomes.with_status(Status::Finished).filter_map(value).collect();
            values.sort_unstable_by(f64::total_cmp);
            Distribution(values)
        };
        let between_tokens = |outcome: &Outcome| {
            let gaps = outcome.output_tokens.checked_sub(1).filter(|&gaps| gaps > 0)?;
            Some((outcome.latency_ms? - outcome.first_token_ms?) / gaps as f64)
        };
        let simulated_s = engine.now().as_secs_f64();
        let ladder = engine.runtime().policy().and_then(|policy| policy.ladder());
        Self {
            requests: outcomes.all.len(),
            aborted: outcomes.with_status(Status::Aborted).count(),
            stats,
            hit_rate: stats.hit_rate(),
            output_digest: outcomes.output_digest(),
            device,
            pools: records.timeline.pool_use(engine.runtime()),
            simulated_s,
            simulated_tokens_per_s: stats.output_tokens as f64 / simulated_s.max(1e-9),
            latencies: Latencies {
                first_token_ms: distribution(|outcome| outcome.first_token_ms),
                between_tokens_ms: distribution(between_tokens),
                latency_ms: distribution(|outcome| outcome.latency_ms),
            },
            control_us_per_step: records.control.as_secs_f64() * 1e6 / stats.steps.max(1) as f64,
            slowest_step_us: records.slowest_step.as_secs_f64() * 1e6,
            padding: ladder.and_then(|ladder| Padding::new(ladder, &engine.worker().steps_by_size)),
            verified_rows: outcomes.verified_rows,
            experts: Experts::new(records.rebalances.iter().map(|(_, report)| report)),
        }
    }

    pub(super) fn violations(&self) -> u64 {
        self.stats.violations
    }

    /// Labels and figures. What did not happen is left out.
    pub(super) fn rows(&self) -> Vec<Vec<String>> {
        let (stats, mut rows) = (&self.stats, Vec::new());
        let mut row = |label: &str, value: String| rows.push(vec![label.to_owned(), value]);
        let part = |some: u64, all: u64| format!("{} of {}", grouped(some), grouped(all));
        row("requests finished", part(stats.finished, self.requests as u64));
        row("prompt tokens", grouped(stats.prompt_tokens));
        row("hit tokens", format!("{} ({})", grouped(stats.hit_tokens), percent(self.hit_rate)));
        row("output tokens", grouped(stats.output_tokens));
        row("retractions", grouped(stats.retractions));
        for (label, count) in [
            ("requests refused", stats.refused),
            ("requests aborted", self.aborted as u64),
            ("preemptions", stats.preemptions),
            ("turns resumed from a session's KV", stats.sessions_resumed),
            ("states restored from the cache", stats.states_restored),
            ("transfers", stats.transfers),
            ("captured rows verified", self.verified_rows),
        ] {
            if count > 0 {
                row(label, grouped(count));
            }
        }
        if stats.drafts > 0 {
            row("drafts accepted", part(stats.accepted_drafts, stats.drafts));
        }
        for pool in &self.pools {
            row(
                &format!(
                    "{} pool of {} {}s, mean / peak use",
                    pool.pool,
                    grouped(pool.total.into()),
                    pool.pool.unit()
                ),
                format!("{} / {}", percent(pool.mean), percent(pool.peak)),
            );
        }
        if let Some(Padding { graphs, default, fitted, .. }) = self.padding {
            row(
                &format!("padding with {graphs} graphs, default / fitted"),
                format!("{} / {}", percent(default), percent(fitted)),
            );
        }
        if let Some(Experts { rebalances, balance_before, balance_after, moves }) = self.experts {
            row(
                "expert balance, before / after",
                format!("{balance_before:.3} / {balance_after:.3}"),
            );
            row("rebalances / copies moved", format!("{rebalances} / {}", grouped(moves as u64)));
        }
        row("simulated time", format!("{} s", grouped(self.simulated_s.round() as u64)));
        row(
            "simulated output",
            format!("{} tokens/s", grouped(self.simulated_tokens_per_s.round() as u64)),
        );
        for (name, distribution) in
            self.latencies.named().into_iter().filter(|it| !it.1.0.is_empty())
        {
            let figure =
                |(_, share)| grouped(distribution.quantile(share).unwrap_or(0.0).round() as u64);
            row(
                &format!("simulated {name}, p50 / p90 / p99"),
                format!("{} ms", PERCENTILES.map(figure).join(" / ")),
            );
        }
        row("steps", grouped(stats.steps));
        row(
            "control plane a step, mean / slowest",
            format!(
                "{:.1} / {} µs",
                self.control_us_per_step,
                grouped(self.slowest_step_us as u64)
            ),
        );
        row("audits", format!("{} ({})", grouped(stats.audits), self.device));
        row("violations", grouped(stats.violations));
        row("output digest", self.output_digest.clone());
        rows
    }
}

impl Padding {
    fn new(ladder: &Ladder, steps_by_size: &[u64]) -> Option<Self> {
        let graphs = ladder.sizes().len();
        let fitted = Ladder::fitted(steps_by_size, graphs as u32, ladder.top()).ok()?;
        let share = |ladder: &Ladder| ladder.padding(steps_by_size).fraction();
        Some(Self {
            graphs,
            default: share(ladder),
            fitted: share(&fitted),
            fitted_buckets: fitted.sizes().to_vec(),
        })
    }
}

impl Experts {
    fn new<'a>(reports: impl Iterator<Item = &'a batchloom_eplb::Report> + Clone) -> Option<Self> {
        let balances: Vec<_> = reports.clone().filter_map(|it| it.before.zip(it.after)).collect();
        let mean = |of: fn(&(f64, f64)) -> f64| {
            balances.iter().map(of).sum::<f64>() / balances.len() as f64
        };
        (!balances.is_empty()).then(|| Self {
            rebalances: balances.len(),
            balance_before: mean(|pair| pair.0),
            balance_after: mean(|pair| pair.1),
            moves: reports.map(|report| report.moves).sum(),
        })
    }
}
