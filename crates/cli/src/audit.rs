//! `batchloom audit`: checks who holds each page in a saved state.

use std::{collections::HashMap, path::PathBuf};

use anyhow::{Context, Result, ensure};
use batchloom_invariants::{CheckConfig, Checker, Finding, PoolFigures, PoolKind, Snapshot};
use batchloom_runtime::{
    cuda::{Device, DeviceAuditor, DeviceTable},
    ownership::{Auditor, Claims},
};
use serde::Serialize;

use crate::{
    Verdict,
    device::{self, DeviceChoice},
    input,
    output::{self, Format, grouped},
};

const MAX_SNAPSHOT_MIB: u64 = 256;
/// One GiB. A table on the device is dense, so a single wild row id could ask for any size.
const MAX_TABLE_ENTRIES: u64 = 1 << 28;

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  batchloom replay --snapshot state.json --snapshot-at 1000
  batchloom audit state.json")]
pub(crate) struct Args {
    /// A JSON snapshot, such as `replay --snapshot` writes; `-` is standard input
    snapshot: PathBuf,
    /// Where to audit the page table
    #[arg(long, value_enum, default_value_t)]
    device: DeviceChoice,
}

#[derive(Debug, Serialize)]
struct Outcome {
    step: u64,
    device: String,
    pools: Vec<PoolFigures>,
    /// The number of findings in both lists.
    violations: usize,
    findings: Vec<Finding>,
    table_findings: Vec<Finding>,
}

pub(crate) fn run(args: Args, format: Format) -> Result<Verdict> {
    let text = input::read_text(&args.snapshot, MAX_SNAPSHOT_MIB)?;
    let snapshot: Snapshot = serde_json::from_str(&text)
        .with_context(|| format!("{} is not a valid snapshot", input::name(&args.snapshot)))?;
    drop(text);

    let violation = Checker::new(CheckConfig::default()).audit(&snapshot).err();
    let findings = violation.map_or(Vec::new(), |violation| violation.findings);
    let tables = [PoolKind::Full, PoolKind::Window].map(|pool| {
        let mut claims = Claims::default();
        claims.gather(pool, &snapshot);
        claims
    });
    let on_gpu = args.device.on_gpu(|gpu| Ok((audit_on_gpu(&gpu, &tables)?, gpu)))?;
    let (table_findings, gpu) = on_gpu.unzip();
    let table_findings =
        table_findings.unwrap_or_else(|| tables.iter().flat_map(audit_on_cpu).collect());

    let outcome = Outcome {
        step: snapshot.step(),
        device: device::describe(gpu.as_ref()),
        pools: snapshot.pools().collect(),
        violations: findings.len() + table_findings.len(),
        findings,
        table_findings,
    };
    match format {
        Format::Json => output::print_json(&outcome)?,
        Format::Table => print(&outcome)?,
    }
    Ok(if outcome.violations == 0 { Verdict::Clean } else { Verdict::Finding })
}

fn audit_on_cpu(claims: &Claims) -> Vec<Finding> {
    let mut table: HashMap<u32, Vec<u32>> = HashMap::new();
    for (row, start, pages) in claims.deltas() {
        let (row, columns) = (table.entry(row).or_default(), start as usize..);
        row.resize(row.len().max(columns.start + pages.len()), 0);
        row[columns][..pages.len()].copy_from_slice(pages);
    }
    let row = |row| table.get(&row).map_or(&[][..], Vec::as_slice);
    Auditor::default().check(claims, row).findings(claims)
}

fn audit_on_gpu(gpu: &Device, tables: &[Claims]) -> Result<Vec<Finding>> {
    let mut auditor = DeviceAuditor::new(gpu)?;
    let mut findings = Vec::new();
    for claims in tables {
        let (rows, width) = claims.deltas().fold((0, 0), |(rows, width), (row, start, pages)| {
            (rows.max(u64::from(row) + 1), width.max(u64::from(start) + pages.len() as u64))
        });
        ensure!(
            rows.saturating_mul(width) <= MAX_TABLE_ENTRIES,
            "a table of {rows} rows of {width} entries is over the limit of 1 GiB on the device"
        );
        let mut table = DeviceTable::new(gpu, rows as u32, width as u32)?;
        table.apply(claims.deltas())?;
        auditor.start(claims, &table)?;
        findings.extend(auditor.wait()?.context("the audit gave no report")?.findings(claims));
    }
    Ok(findings)
}

fn print(outcome: &Outcome) -> Result<()> {
    let header =
        ["pool", "total", "available", "evictable", "protected", "session", "uncached", "deferred"];
    let row = |figures: &PoolFigures| {
        let PoolFigures { total, available, evictable, protected, .. } = *figures;
        let PoolFigures { session_held, uncached, deferred, .. } = *figures;
        let counts = [total, available, evictable, protected, session_held, uncached, deferred];
        let counts = counts.map(|count| grouped(count.into()));
        [figures.pool.to_string()].into_iter().chain(counts).collect()
    };
    output::print_table(&header, outcome.pools.iter().map(row))?;
    output::print("")?;
    for (title, findings) in [
        (format!("Holdings at step {}", grouped(outcome.step)), &outcome.findings),
        (format!("Page table ({})", outcome.device), &outcome.table_findings),
    ] {
        let verdict = if findings.is_empty() { " no violation" } else { "" };
        output::print(format_args!("{title}:{verdict}"))?;
        findings.iter().try_for_each(|finding| output::print(format_args!("  {finding}")))?;
    }
    Ok(())
}
