//! Times and scores the planner on one thread.
//!
//! `cargo bench -p batchloom-eplb -- [EARLIER LOAD [FOLLOWING]]` takes JSON files that hold
//! `logical_count` as `[layers][256]`. Without any, it generates a skewed load that drifts.
//! With `--scale`, it plans generated loads for 128 to 1,024 GPUs instead.

use std::{error::Error, hint::black_box, time::Duration};

use batchloom_eplb::{
    Config, Gpu, Load, Manager, Placement, SingleRank, StaticDispatch, Topology, plan, replan,
};
use cpu_time::ThreadTime;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Slots, GPUs, nodes and groups.
const TOPOLOGIES: [(usize, usize, usize, usize); 6] = [
    (288, 32, 4, 8),
    (288, 32, 4, 0),
    (288, 72, 9, 0),
    (288, 144, 18, 0),
    (320, 320, 40, 0),
    (256, 8, 1, 0),
];

fn topology(slots: usize, gpus: usize, nodes: usize, groups: usize) -> Result<Topology> {
    let topology = Topology::new(slots, gpus, nodes)?;
    Ok(if groups > 0 { topology.with_groups(groups)? } else { topology })
}

fn score(placement: &Placement, load: &Load) -> Result<f64> {
    Ok(placement.balancedness(load)?.ok_or("a load is all zero")?)
}

fn read(path: &str) -> Result<Load> {
    let mut file: serde_json::Value = serde_json::from_slice(&std::fs::read(path)?)?;
    Ok(Load::new(serde_json::from_value::<Vec<Vec<f64>>>(file["logical_count"].take())?)?)
}

/// Three log-normal loads, each a few percent from the last.
fn generate(experts: usize) -> Result<Vec<Load>> {
    let mut state = 1u64;
    let mut uniform = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 11) as f64 / (1u64 << 53) as f64
    };
    let mut rows = vec![vec![1e5; experts]; 58];
    let mut loads = Vec::new();
    for spread in [0.75, 0.12, 0.025] {
        for count in rows.iter_mut().flatten() {
            *count *= (spread * ((0..12).map(|_| uniform()).sum::<f64>() - 6.0)).exp();
        }
        loads.push(Load::new(&rows)?);
    }
    Ok(loads)
}

/// The result, and the least CPU time of a few calls, in milliseconds.
fn timed<T>(mut call: impl FnMut() -> Result<T>) -> Result<(T, f64)> {
    let mut least = f64::INFINITY;
    let mut once = || {
        let start = ThreadTime::now();
        let result = call();
        least = least.min(start.elapsed().as_secs_f64() * 1e3);
        result
    };
    let result = once().and(once()).and(once())?;
    Ok((result, least))
}

fn tables(placement: &Placement, load: &Load) -> Result<Vec<StaticDispatch>> {
    let mut layers = Vec::new();
    for (map, counts) in placement.layers().iter().zip(load.rows()) {
        let dispatch = StaticDispatch::new(map, Some(counts))?;
        black_box(dispatch.table(Gpu(0)).collect::<Vec<_>>());
        layers.push(dispatch);
    }
    Ok(layers)
}

fn bench_topology(
    topology: &Topology,
    earlier: &Load,
    load: &Load,
    following: &Load,
) -> Result<()> {
    let busy = load.busy_layers().count() as f64;
    let with_tables = |placement: Placement| Ok((tables(&placement, load)?, placement));
    let name = format!(
        "{}/{}{}",
        topology.slots(),
        topology.gpus(),
        topology.groups().map_or("", |_| " grouped")
    );
    let ((dispatch, first), first_ms) = timed(|| with_tables(plan(load, topology)?))?;
    let delivered: f64 =
        dispatch.iter().zip(load.rows()).filter_map(|(d, counts)| d.balancedness(counts)).sum();
    let layers = first.layers().iter().zip(load.rows());
    let nearest: f64 = layers.filter_map(|(map, counts)| map.nearest_balancedness(counts)).sum();
    println!(
        "{name:15} first    {first_ms:5.1} ms  balance {:.5}  static {:.5}  in SGLang {:.5}",
        score(&first, load)?,
        delivered / busy,
        nearest / busy
    );

    let running = plan(earlier, topology)?;
    let slots = busy * topology.slots() as f64;
    let mut cases = vec![("replan", topology.clone(), None)];
    for (label, share) in [("1%", 0.01), ("5%", 0.05), ("20%", 0.2)] {
        cases.push((label, topology.clone(), Some((slots * share) as usize)));
    }
    let lame = topology.clone().with_dead([Gpu(5)])?;
    cases.extend(lame.check_fit(load.experts()).ok().map(|()| ("lost GPU", lame, None)));
    for (label, topology, budget) in cases {
        // A loss is measured alone, from the plan for the same load.
        let from = if topology == *running.topology() { &running } else { &first };
        let ((_, new), ms) = timed(|| with_tables(replan(load, &topology, from, budget)?))?;
        let moves: usize =
            load.busy_layers().map(|l| new.layers()[l].moves_from(&from.layers()[l])).sum();
        println!(
            "{name:15} {label:8} {ms:5.1} ms  balance {:.5}  next   {:.5}  moves {moves:5} ({:.1}%)",
            score(&new, load)?,
            score(&new, following)?,
            100.0 * moves as f64 / slots,
        );
    }
    Ok(())
}

/// The manager's cost per pass, with its dumps and without planning.
fn bench_ticks(layers: usize, experts: usize, slots: usize, gpus: usize) -> Result<()> {
    const PASSES: usize = 5000;
    let placement = Placement::trivial(&Topology::new(slots, gpus, 1)?, layers, experts)?;
    let mut manager = Manager::new(Config { threshold: 0.0, ..Config::default() }, &placement)?;
    let ((), ms) = timed(|| {
        for pass in 0..PASSES {
            manager.counts_mut()[pass % slots] += 1;
            let _ = black_box(manager.tick(Duration::ZERO, &mut SingleRank)?);
        }
        Ok(())
    })?;
    println!("tick, {layers} layers of {slots} slots: {:.0} ns", ms * 1e6 / PASSES as f64);
    Ok(())
}

/// Doubles the GPUs, for one model and for a model that grows with them.
fn bench_scale() -> Result<()> {
    println!(
        "experts slots GPUs groups | ms: first, tables, replan, lost GPU | balance: first, replan | moved"
    );
    for (width, grows, grouped) in [
        (1, false, false),
        (2, false, false),
        (4, false, false),
        (2, true, false),
        (4, true, false),
        (4, true, true),
    ] {
        for gpus in [128, 256, 512, 1024] {
            let slots = width * gpus;
            let experts = if grows { slots / 8 * 7 } else { 256 };
            if slots <= experts {
                continue;
            }
            let groups = if grouped { gpus / 4 } else { 0 };
            let (topology, loads) = (topology(slots, gpus, gpus / 8, groups)?, generate(experts)?);
            let (running, load) = (plan(&loads[0], &topology)?, &loads[1]);
            let (first, first_ms) = timed(|| Ok(plan(load, &topology)?))?;
            let (_, tables_ms) = timed(|| tables(&first, load))?;
            let (next, next_ms) = timed(|| Ok(replan(load, &topology, &running, None)?))?;
            let lame = topology.clone().with_dead([Gpu(5)])?;
            let (_, lost_ms) = timed(|| Ok(replan(load, &lame, &first, None)?))?;
            println!(
                "{experts:4} {slots:4} {gpus:4} {groups:3} | {first_ms:6.1} {tables_ms:6.1} {next_ms:6.1} \
                 {lost_ms:6.1} | {:.4} {:.4} | {:.1}%",
                score(&first, load)?,
                score(&next, load)?,
                100.0 * next.moves_from(&running) as f64 / (slots * load.layers()) as f64
            );
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    if std::env::args().any(|arg| arg == "--scale") {
        return bench_scale();
    }
    let paths = std::env::args().skip(1).filter(|arg| !arg.starts_with("--"));
    let mut loads = paths.map(|path| read(&path)).collect::<Result<Vec<_>>>()?;
    if loads.is_empty() {
        loads = generate(256)?;
    }
    let nth = |index: usize| &loads[index.min(loads.len() - 1)];
    for (slots, gpus, nodes, groups) in TOPOLOGIES {
        bench_topology(&topology(slots, gpus, nodes, groups)?, nth(0), nth(1), nth(2))?;
    }
    bench_ticks(4, 32, 40, 8)?;
    bench_ticks(58, 256, 288, 32)
}
