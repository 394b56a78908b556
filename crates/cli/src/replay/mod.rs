//! `batchloom replay`: serves a trace on the runtime, with the simulated worker for a model.

mod args;
mod arrivals;
mod config;
mod drive;
mod exports;
mod kv_events;
mod metered;
mod outcomes;
mod page;
mod report;
mod timeline;

use std::{collections::HashMap, path::Path};

use anyhow::{Result, anyhow, ensure};
use batchloom_runtime::{
    Bootstrap, BootstrapError, Capture, Engine, Rebalancing, SettingsError, sim::SimWorker,
};

pub(crate) use self::args::Args;
use self::{
    args::Files,
    arrivals::Arrivals,
    config::Config,
    drive::{Records, Replay},
    exports::Exports,
    metered::Metered,
    outcomes::{Outcomes, Status},
    report::Report,
};
use crate::{
    Verdict, device, input,
    output::{self, Format},
    trace::Trace,
};

const DEFAULT_CAPACITY: u32 = 4 << 20;
/// Rows for many more would not fit the default budget, in a replay that has not asked for any.
const MAX_CAPTURED_SLOTS: u64 = 512 << 20;
/// Each running request's own, two that it saves, and one that stays cached.
const STATE_SLOTS_PER_REQUEST: u32 = 4;

pub(crate) fn run(args: Args, format: Format) -> Result<Verdict> {
    let Files { requests, html, snapshot, .. } = &args.files;
    output::check_files(
        [requests, html, snapshot, &args.exports.metrics].into_iter().flatten(),
        args.trace.trace.iter().chain(&args.config),
    )?;
    let mut config = args.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
    let flagged = args.flags.apply(&mut config.settings);
    config.device = args.device.unwrap_or(config.device);
    let trace = args.trace.load()?;
    fill_in(&mut config, &trace);

    let (engine, device) =
        start(&config, &|error| explain(error, args.config.as_deref(), &flagged))?;
    let capture = config.settings.capture;
    let mut replay = Replay {
        engine,
        arrivals: Arrivals::new(&trace, capture.is_some()),
        outcomes: Outcomes::new(&trace, args.files.output_ids, capture),
        pace: args.pace,
        snapshot_at: args.files.snapshot_at,
        exports: Exports::start(&args.exports, config.settings.worker.rank)?,
        records: Records::default(),
    };
    let finding = replay.run().err();
    if let Some(finding) = &finding {
        output::note(format_args!("{finding:#}"));
    } else if let Some(step) = replay.snapshot_at {
        let steps = replay.engine.runtime().stats().steps;
        ensure!(
            step <= steps,
            "--snapshot-at {step} is beyond the replay, which took {steps} steps"
        );
    }
    if let Some(reason) =
        replay.outcomes.with_status(Status::Refused).find_map(|it| it.reason.as_ref())
    {
        tracing::warn!("some requests were refused, the first because {reason}");
    }

    let report = Report::new(&replay, device, finding.is_some());
    replay.exports.finish(replay.engine.runtime_mut(), &replay.records.rebalances)?;
    write_files(&args.files, &trace, &mut replay, &report)?;
    match format {
        Format::Json => output::print_json(&report)?,
        Format::Table => output::print_table(&[], report.rows())?,
    }
    Ok(if report.violations() == 0 { Verdict::Clean } else { Verdict::Finding })
}

/// Gives a value to what the library leaves to the engine, so that each flag works alone.
fn fill_in(config: &mut Config, trace: &Trace) {
    let settings = &mut config.settings;
    if config.worker.sizing.is_none() {
        let pages = *settings.capacity.get_or_insert(DEFAULT_CAPACITY) / settings.page_size.max(1);
        let slots = settings.max_running.saturating_mul(STATE_SLOTS_PER_REQUEST);
        if settings.unified && settings.window.is_none() {
            // Their bytes join the budget, so they must not dwarf a small capacity.
            settings.state_slots.get_or_insert(slots.min(pages / 16).max(STATE_SLOTS_PER_REQUEST));
        } else if settings.int8_checkpoints {
            settings.state_slots.get_or_insert(slots);
        }
    }
    if trace.built_in {
        settings.eplb.get_or_insert_with(Rebalancing::default);
        let slots = u64::from(settings.capacity.unwrap_or(0)) * u64::from(settings.dcp);
        let can_capture = !settings.remote_prefill && slots <= MAX_CAPTURED_SLOTS;
        settings.capture = settings.capture.or(can_capture.then_some(Capture::Experts));
    }
    // This keeps the page table on a GPU as narrow as the trace allows.
    let mut histories = HashMap::new();
    let lengths = trace.requests.iter().map(|request| {
        let mut alone = 0u32;
        let len = request.session.map_or(&mut alone, |id| histories.entry(id).or_default());
        *len = len.saturating_add(request.prompt.len().0).saturating_add(request.output_len);
        *len
    });
    settings.context_len.get_or_insert(lengths.fold(1, u32::max));
}

/// Names a bad setting as the user wrote it. `flagged` are the keys that flags have set.
fn explain(error: BootstrapError, config: Option<&Path>, flagged: &[&str]) -> anyhow::Error {
    let error = match error {
        BootstrapError::Worker(cause) => anyhow::Error::from_boxed(cause),
        BootstrapError::Settings(error) => error.into(),
        error => error.into(),
    };
    match (error.downcast_ref(), config) {
        (Some(SettingsError { key, problem }), _) if config.is_none() || flagged.contains(key) => {
            anyhow!("--{} {problem}", key.replace('_', "-"))
        }
        (_, Some(path)) => error.context(input::name(path).into_owned()),
        (_, None) => error,
    }
}

/// The engine, and the name of the device that audits its page table.
fn start(
    config: &Config,
    explain: &dyn Fn(BootstrapError) -> anyhow::Error,
) -> Result<(Engine<Metered>, String)> {
    let on = |sim| Bootstrap::new(&config.settings).start(|_, _| Ok(Metered::new(sim)));
    // On the CPU first, so that a bad setting is not blamed on the GPU.
    let on_cpu = on(SimWorker::new(config.worker)).map_err(explain)?;
    let on_gpu = config.device.on_gpu(|gpu| {
        let name = device::describe(Some(&gpu));
        Ok((on(SimWorker::new(config.worker).with_gpu(gpu))?, name))
    })?;
    Ok(on_gpu.unwrap_or((on_cpu, device::describe(None))))
}

fn write_files(
    files: &Files,
    trace: &Trace,
    replay: &mut Replay<'_>,
    report: &Report,
) -> Result<()> {
    if let Some(path) = &files.requests {
        output::write_file(path, |file| {
            replay.outcomes.all.iter().try_for_each(|outcome| {
                serde_json::to_writer(&mut *file, outcome)?;
                Ok(writeln!(file)?)
            })
        })?;
    }
    if let Some(path) = &files.snapshot {
        let snapshot =
            replay.records.snapshot.take().unwrap_or_else(|| replay.engine.runtime().snapshot());
        output::write_file(path, |file| Ok(serde_json::to_writer(file, &snapshot)?))?;
    }
    files.html.as_ref().map_or(Ok(()), |path| page::draw(&trace.name, replay, report)?.write(path))
}
