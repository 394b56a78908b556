//! A runtime's figures, through the `metrics` facade.

use batchloom_eplb::Report;
use batchloom_invariants::{PoolFigures, StepFigures};
use metrics::{Counter, Gauge, Label, counter, describe_counter, describe_gauge, gauge};

use crate::{Runtime, Stats};

/// A name, its help text, and how to read the value.
type Metric<Source, Value> = (&'static str, &'static str, fn(&Source) -> Value);

#[rustfmt::skip]
const COUNTERS: [Metric<Stats, u64>; 14] = [
    ("batchloom_requests_submitted_total", "Requests taken.", |it| it.submitted),
    ("batchloom_requests_refused_total", "Requests refused on arrival.", |it| it.refused),
    ("batchloom_requests_finished_total", "Requests whose output is whole.", |it| it.finished),
    ("batchloom_steps_total", "Steps planned.", |it| it.steps),
    ("batchloom_prompt_tokens_total", "Prompt tokens of admitted requests.", |it| it.prompt_tokens),
    ("batchloom_hit_tokens_total", "Prompt tokens that were cached at first admission.", |it| it.hit_tokens),
    ("batchloom_prefill_tokens_total", "Tokens prefilled, repeats included.", |it| it.prefill_tokens),
    ("batchloom_output_tokens_total", "Tokens generated.", |it| it.output_tokens),
    ("batchloom_draft_tokens_total", "Draft tokens verified.", |it| it.drafts),
    ("batchloom_accepted_draft_tokens_total", "Draft tokens accepted.", |it| it.accepted_drafts),
    ("batchloom_retractions_total", "Requests sent back to the queue.", |it| it.retractions),
    ("batchloom_preemptions_total", "Retractions for a higher priority.", |it| it.preemptions),
    ("batchloom_audits_total", "Full audits of who holds each page.", |it| it.audits),
    ("batchloom_violations_total", "Failed checks.", |it| it.violations),
];

#[rustfmt::skip]
const GAUGES: [Metric<StepFigures, u32>; 4] = [
    ("batchloom_running_requests", "Requests admitted and not finished.", |it| it.running),
    ("batchloom_waiting_requests", "Requests in the queue.", |it| it.waiting),
    ("batchloom_batch_requests", "Requests in the last step.", |it| it.batch_requests),
    ("batchloom_batch_tokens", "Tokens in the last step.", |it| it.batch_tokens),
];

const POOL_UNITS: &str = "A pool's pages, slots, rows or slabs. The states add up to its capacity.";

#[rustfmt::skip]
const POOL_GAUGES: [(Option<&str>, Metric<PoolFigures, f64>); 8] = [
    (None, ("batchloom_pool_capacity_units", "A pool's size in pages, slots, rows or slabs.", |it| it.total.into())),
    (None, ("batchloom_pool_usage_ratio", "The share that is neither free nor evictable.", PoolFigures::usage)),
    (Some("available"), ("batchloom_pool_units", POOL_UNITS, |it| it.available.into())),
    (Some("evictable"), ("batchloom_pool_units", POOL_UNITS, |it| it.evictable.into())),
    (Some("protected"), ("batchloom_pool_units", POOL_UNITS, |it| it.protected.into())),
    (Some("session_held"), ("batchloom_pool_units", POOL_UNITS, |it| it.session_held.into())),
    (Some("uncached"), ("batchloom_pool_units", POOL_UNITS, |it| it.uncached.into())),
    (Some("deferred"), ("batchloom_pool_units", POOL_UNITS, |it| it.deferred.into())),
];

/// One runtime's metrics, named by Prometheus's conventions.
///
/// Install a recorder first, and [`record`](Self::record) after each step or as often as they are
/// scraped. Some series are registered at their first value, with the recorder of that moment.
#[derive(Debug)]
pub struct Metrics {
    labels: Vec<Label>,
    counters: [Counter; COUNTERS.len()],
    gauges: [Gauge; GAUGES.len()],
    hit_ratio: Gauge,
    page_tokens: Gauge,
    /// In the order of the runtime's figures, which never changes.
    pools: Vec<[Gauge; POOL_GAUGES.len()]>,
}

impl Metrics {
    /// Every series gets `labels`, which tell the runtimes of one process apart.
    pub fn new(labels: &[(&str, &str)]) -> Self {
        let labels: Vec<_> = labels
            .iter()
            .map(|&(key, value)| Label::new(key.to_owned(), value.to_owned()))
            .collect();
        let gauge = |name, help| described_gauge(name, help, labels.clone());
        Self {
            counters: COUNTERS.map(|(name, help, _)| described_counter(name, help, labels.clone())),
            gauges: GAUGES.map(|(name, help, _)| gauge(name, help)),
            hit_ratio: gauge(
                "batchloom_hit_ratio",
                "Hit tokens over prompt tokens, since the start.",
            ),
            page_tokens: gauge("batchloom_page_size_tokens", "Tokens in a KV page."),
            pools: Vec::new(),
            labels,
        }
    }

    /// Brings the series up to date. Once the pools are known, it allocates nothing.
    pub fn record(&mut self, runtime: &Runtime) {
        let (stats, figures) = (runtime.stats(), runtime.figures());
        self.counters.iter().zip(COUNTERS).for_each(|(it, (.., read))| it.absolute(read(&stats)));
        self.gauges.iter().zip(GAUGES).for_each(|(it, (.., read))| it.set(read(figures)));
        self.hit_ratio.set(stats.hit_rate());
        self.page_tokens.set(runtime.dimensions().layout.page.get());
        for pool in figures.pools.iter().skip(self.pools.len()) {
            self.pools.push(POOL_GAUGES.map(|(state, (name, help, _))| {
                let mut labels = self.labels.clone();
                labels.push(Label::new("pool", pool.pool.to_string()));
                labels.extend(state.map(|state| Label::new("state", state)));
                described_gauge(name, help, labels)
            }));
        }
        for (gauges, pool) in self.pools.iter().zip(&figures.pools) {
            gauges.iter().zip(POOL_GAUGES).for_each(|(it, (_, (.., read)))| it.set(read(pool)));
        }
    }

    /// Counts a rebalance, such as [`Engine::take_rebalance`](crate::Engine::take_rebalance) gives.
    pub fn record_rebalance(&self, report: &Report) {
        let counter = |name, help| described_counter(name, help, self.labels.clone());
        counter("batchloom_expert_rebalances_total", "Finished rebalances.").increment(1);
        counter("batchloom_expert_moves_total", "Copies of expert weights moved.")
            .increment(report.moves as u64);
        for (placement, balance) in [("before", report.before), ("after", report.after)] {
            let Some(balance) = balance else { continue };
            let labels = self.labels.iter().cloned().chain([Label::new("placement", placement)]);
            let help = "Mean over highest GPU load, on the counts of the last rebalance.";
            described_gauge("batchloom_expert_balance_ratio", help, labels.collect()).set(balance);
        }
    }
}

fn described_counter(name: &'static str, help: &'static str, labels: Vec<Label>) -> Counter {
    describe_counter!(name, help);
    counter!(name, labels)
}

fn described_gauge(name: &'static str, help: &'static str, labels: Vec<Label>) -> Gauge {
    describe_gauge!(name, help);
    gauge!(name, labels)
}
