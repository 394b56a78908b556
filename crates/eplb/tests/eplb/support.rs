//! Builders and generators that the tests share.

use batchloom_eplb::{Expert, Gpu, Load, Placement, Topology};
use proptest::{collection::vec, prelude::*};

pub(crate) fn topology(slots: usize, gpus: usize, nodes: usize) -> Topology {
    Topology::new(slots, gpus, nodes).unwrap()
}

pub(crate) fn load(rows: &[&[f64]]) -> Load {
    Load::new(rows).unwrap()
}

pub(crate) fn placement(topology: &Topology, experts: usize, rows: &[&[u32]]) -> Placement {
    Placement::new(topology, experts, rows.iter().map(|row| row.iter().map(|&id| Expert(id))))
        .unwrap()
}

pub(crate) fn balance(placement: &Placement, load: &Load) -> f64 {
    placement.balancedness(load).unwrap().unwrap_or(1.0)
}

pub(crate) fn shared_replicas(placement: &Placement) -> usize {
    placement.layers().iter().map(|map| map.shared_replicas()).sum()
}

/// Log-normal loads of 256 experts, the second about 5% from the first.
pub(crate) fn drifting(layers: usize) -> [Load; 2] {
    let mut state = 7u32;
    let mut uniform = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        f64::from(state) / f64::from(u32::MAX) - 0.5
    };
    let mut rows = vec![vec![1e4; 256]; layers];
    [0.75, 0.12].map(|spread| {
        for count in rows.iter_mut().flatten() {
            *count *= (spread * (0..12).map(|_| uniform()).sum::<f64>()).exp();
        }
        Load::new(&rows).unwrap()
    })
}

/// Counts with ties, zeros and outliers.
pub(crate) fn counts(experts: usize) -> impl Strategy<Value = Vec<f64>> {
    let count = prop_oneof![2 => 0..3u32, 6 => 0..100u32, 1 => 0..5000u32].prop_map(f64::from);
    prop_oneof![9 => vec(count, experts), 1 => Just(vec![0.0; experts])]
}

/// Any valid placement: it may double replicas and split groups.
fn any_placement(topology: Topology, experts: usize) -> impl Strategy<Value = Placement> {
    let spares = vec(0..experts as u32, topology.slots() - experts);
    let row = spares
        .prop_map(move |spares| (0..experts as u32).chain(spares).map(Expert).collect::<Vec<_>>());
    vec(row.prop_shuffle(), 2)
        .prop_map(move |rows| Placement::new(&topology, experts, rows).unwrap())
}

#[derive(Debug, Clone)]
pub(crate) struct Case {
    pub(crate) topology: Topology,
    /// The same with up to two dead GPUs.
    pub(crate) lame: Topology,
    pub(crate) loads: [Load; 2],
    pub(crate) placements: [Placement; 2],
}

pub(crate) fn case() -> impl Strategy<Value = Case> {
    (1..4usize, 1..5usize, 1..6usize, 0..3usize, 0.3..1.2f64).prop_flat_map(
        |(nodes, per_node, width, groups_per_node, fill)| {
            let mut topology = topology(nodes * per_node * width, nodes * per_node, nodes);
            let groups = nodes * groups_per_node.min(per_node * width);
            if groups > 0 {
                topology = topology.with_groups(groups).unwrap();
            }
            let unit = groups.max(1);
            let experts =
                (((topology.slots() as f64 * fill.min(1.0)) as usize) / unit).max(1) * unit;
            let load = || vec(counts(experts), 2).prop_map(|rows| Load::new(rows).unwrap());
            let placement = || any_placement(topology.clone(), experts);
            let dead = vec((0..topology.gpus() as u32).prop_map(Gpu), 0..3);
            ([load(), load()], [placement(), placement()], dead).prop_map(
                move |(loads, placements, dead)| {
                    let lame = topology.clone().with_dead(dead).unwrap();
                    let lame =
                        if lame.check_fit(experts).is_ok() { lame } else { topology.clone() };
                    Case { topology: topology.clone(), lame, loads, placements }
                },
            )
        },
    )
}
