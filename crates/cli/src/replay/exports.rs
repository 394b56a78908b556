//! What a replay tells other programs while it runs: metrics, and KV events.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::Result;
use batchloom_runtime::{Metrics, Runtime};
use metrics::with_local_recorder;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};

use super::kv_events::{self, Events};
use crate::output;

const REWRITE_EVERY: Duration = Duration::from_secs(1);

type Rebalances = [(Duration, batchloom_eplb::Report)];

#[derive(Debug, clap::Args)]
#[group(id = "exports")]
#[command(next_help_heading = "Output")]
pub(crate) struct Args {
    /// Write metrics in Prometheus text format, every second and at the end
    #[arg(long, value_name = "FILE")]
    pub metrics: Option<PathBuf>,
    #[command(flatten)]
    kv_events: kv_events::Args,
}

#[derive(Debug)]
pub(super) struct Exports {
    metrics: Option<MetricsFile>,
    events: Option<Events>,
}

impl Exports {
    pub(super) fn start(args: &Args, rank: u32) -> Result<Self> {
        let events = Events::start(&args.kv_events, rank)?;
        Ok(Self { metrics: args.metrics.clone().map(MetricsFile::new), events })
    }

    pub(super) fn update(&mut self, runtime: &mut Runtime, rebalances: &Rebalances) {
        if let Some(events) = &mut self.events {
            events.publish(runtime);
        }
        if let Some(file) = self.metrics.as_mut().filter(|it| it.is_due()) {
            // A fault that lasts is reported by the last write.
            file.write(runtime, rebalances).ok();
        }
    }

    pub(super) fn finish(&mut self, runtime: &mut Runtime, rebalances: &Rebalances) -> Result<()> {
        self.events.take().map_or(Ok(()), |events| events.close(runtime))?;
        self.metrics.as_mut().map_or(Ok(()), |file| file.write(runtime, rebalances))
    }
}

#[derive(Debug)]
struct MetricsFile {
    path: PathBuf,
    recorder: PrometheusRecorder,
    metrics: Metrics,
    rebalances_counted: usize,
    /// `None` for a pipe or standard output, which takes one set of values.
    written: Option<Instant>,
}

impl MetricsFile {
    fn new(path: PathBuf) -> Self {
        let recorder = PrometheusBuilder::new().build_recorder();
        let metrics = with_local_recorder(&recorder, || Metrics::new(&[]));
        let written = output::is_file(&path).then(Instant::now);
        Self { path, recorder, metrics, rebalances_counted: 0, written }
    }

    fn is_due(&self) -> bool {
        self.written.is_some_and(|written| written.elapsed() >= REWRITE_EVERY)
    }

    fn write(&mut self, runtime: &Runtime, rebalances: &Rebalances) -> Result<()> {
        with_local_recorder(&self.recorder, || {
            self.metrics.record(runtime);
            for (_, report) in &rebalances[self.rebalances_counted..] {
                self.metrics.record_rebalance(report);
            }
        });
        self.rebalances_counted = rebalances.len();
        self.written = self.written.map(|_| Instant::now());
        let text = self.recorder.handle().render();
        output::write_file(&self.path, |file| Ok(file.write_all(text.as_bytes())?))
    }
}
