//! `replay --html`.

use anyhow::Result;
use batchloom_batch_policy::Ladder;
use batchloom_invariants::{PoolFigures, PoolKind};

use super::{drive::Replay, report::Report, timeline::Sample};
use crate::html::{Axis, Marks, Page, Scale, Series};

const TIME: Axis<'_> = Axis { label: "simulated seconds", scale: Scale::Plain };

type Term = fn(&PoolFigures) -> u32;

const OWNERS: [(&str, Term); 5] = [
    ("requests", |pool| pool.uncached),
    ("cache, in use", |pool| pool.protected),
    ("sessions", |pool| pool.session_held),
    ("waiting for a step", |pool| pool.deferred),
    ("cache, evictable", |pool| pool.evictable),
];

pub(super) fn draw(name: &str, replay: &Replay<'_>, report: &Report) -> Result<Page> {
    let samples = &replay.records.timeline.samples;
    let over_time = |name: &str, value: &dyn Fn(&Sample) -> f64| {
        Series::new(name, samples.iter().map(|sample| (sample.time.as_secs_f64(), value(sample))))
    };
    let axis = |label, scale| Axis { label, scale };
    let mut page = Page::new(&format!("Replay of {name}"));
    page.paragraph(
        "Times come from a cost model, apart from the control plane's own, which is measured.",
    );
    page.table(&[], report.rows());

    let pools = replay.engine.runtime().figures().pools.iter().enumerate();
    for (at, pool) in pools.filter(|(_, pool)| pool.pool != PoolKind::Rows) {
        let share = |sample: &Sample, term: Term| {
            f64::from(sample.figures.pools.get(at).map_or(0, term)) / f64::from(pool.total)
        };
        let owners = OWNERS.map(|(owner, term)| over_time(owner, &|sample| share(sample, term)));
        page.heading(&format!("Who holds the {} pool", pool.pool));
        page.chart(Marks::StackedAreas, TIME, axis("share of the pool", Scale::Percent), &owners)?;
    }

    let hit_rate =
        |Sample { stats, .. }: &Sample| stats.hit_tokens as f64 / stats.prompt_tokens as f64;
    page.heading("Hit rate");
    page.chart(
        Marks::Lines,
        TIME,
        axis("prompt tokens hit so far", Scale::Percent),
        &[over_time("hit rate", &hit_rate)],
    )?;

    let requests = [
        over_time("running", &|sample| sample.figures.running.into()),
        over_time("waiting", &|sample| sample.figures.waiting.into()),
    ];
    page.heading("Requests").chart(
        Marks::Lines,
        TIME,
        axis("requests", Scale::Whole),
        &requests,
    )?;

    for (name, distribution) in report.latencies.named() {
        let shares = (1..=200).map(|step| f64::from(step) / 200.0);
        let points = shares.filter_map(|share| Some((share, distribution.quantile(share)?)));
        page.heading(&format!("Latency: {name}"));
        page.chart(
            Marks::Lines,
            axis("percentile", Scale::Percent),
            axis("simulated ms", Scale::Plain),
            &[Series::new(name, points)],
        )?;
    }

    let steps_by_size = &replay.engine.worker().steps_by_size;
    let by_size = |name: &str, value: &dyn Fn(u32, u64) -> u64| {
        let sizes = (0u32..).zip(steps_by_size).skip(1);
        Series::new(name, sizes.map(|(size, &steps)| (size.into(), value(size, steps) as f64)))
    };
    let batch = axis("requests in a decode batch", Scale::Whole);
    page.heading("Batch sizes").chart(
        Marks::Lines,
        batch,
        axis("steps", Scale::Whole),
        &[by_size("steps", &|_, steps| steps)],
    )?;
    let ladder = replay.engine.runtime().policy().and_then(|policy| policy.ladder());
    if let Some((ladder, padding)) = ladder.zip(report.padding.as_ref()) {
        let fitted = Ladder::new(&padding.fitted_buckets)?;
        let padded =
            [("default buckets", ladder), ("fitted buckets", &fitted)].map(|(name, ladder)| {
                by_size(name, &|size, steps| {
                    steps * u64::from(ladder.bucket(size).map_or(0, |it| it.size - size))
                })
            });
        page.heading("Padding").chart(
            Marks::Lines,
            batch,
            axis("padding entries", Scale::Whole),
            &padded,
        )?;
        page.paragraph(&format!("The fitted buckets are {:?}.", padding.fitted_buckets));
    }

    let rebalances = &replay.records.rebalances;
    if !rebalances.is_empty() {
        let balance = |name, of: fn(&batchloom_eplb::Report) -> Option<f64>| {
            Series::new(
                name,
                rebalances.iter().filter_map(|(time, it)| Some((time.as_secs_f64(), of(it)?))),
            )
        };
        let series =
            [balance("before each rebalance", |it| it.before), balance("after", |it| it.after)];
        page.heading("Expert balance").chart(
            Marks::Lines,
            TIME,
            axis("mean over highest GPU load", Scale::Percent),
            &series,
        )?;
    }
    Ok(page)
}
