//! The planner against a search of every placement.

use batchloom_eplb::{Expert, Placement, Topology, plan, replan};
use proptest::prelude::*;

use crate::support::{balance, counts, load, topology};

const EXPERTS: usize = 4;

/// Every placement that neither doubles a replica nor splits a group, up to order within a GPU.
fn all_placements(topology: &Topology) -> Vec<Placement> {
    let sets: Vec<_> = (0..1u32 << EXPERTS)
        .filter(|set| set.count_ones() as usize == topology.slots_per_gpu())
        .collect();
    let row = |index: usize| {
        let chosen =
            (0..topology.gpus() as u32).map(|gpu| sets[index / sets.len().pow(gpu) % sets.len()]);
        chosen
            .flat_map(|set| (0..EXPERTS as u32).filter(move |e| set >> e & 1 == 1))
            .map(Expert)
            .collect::<Vec<_>>()
    };
    (0..sets.len().pow(topology.gpus() as u32))
        .filter_map(|index| Placement::new(topology, EXPERTS, [row(index)]).ok())
        .filter(|placement| placement.layers()[0].spilled().is_empty())
        .collect()
}

fn tiny() -> impl Strategy<Value = Topology> {
    let global = [(4, 2), (5, 5), (6, 2), (6, 3), (8, 4), (9, 3)]
        .map(|(slots, gpus)| topology(slots, gpus, 1));
    let grouped = [(4, 4), (4, 2), (8, 4)]
        .map(|(slots, gpus)| topology(slots, gpus, 2).with_groups(4).unwrap());
    proptest::sample::select([&global[..], &grouped].concat())
}

proptest! {
    #[test]
    fn a_tiny_plan_is_the_best(topology in tiny(), counts in counts(EXPERTS)) {
        let load = load(&[&counts]);
        let best = all_placements(&topology).iter().map(|p| balance(p, &load)).fold(0.0, f64::max);
        prop_assert!(balance(&plan(&load, &topology).unwrap(), &load) > best - 1e-5);
    }

    #[test]
    fn a_tiny_replan_with_moves_to_spare_is_the_best(
        topology in tiny(),
        counts in counts(EXPERTS),
        start: proptest::sample::Index,
    ) {
        let (load, all) = (load(&[&counts]), all_placements(&topology));
        let best = all.iter().map(|p| balance(p, &load)).fold(0.0, f64::max);
        let next = replan(&load, &topology, start.get(&all), Some(topology.slots())).unwrap();
        // A layer within 0.001 of even is left as it is.
        prop_assert!(balance(&next, &load) > (best - 2e-4).min(0.999));
    }

    #[test]
    fn with_one_slot_a_gpu_every_budget_is_spent_best(
        counts in counts(EXPERTS),
        start: proptest::sample::Index,
        budget in 0..3usize,
    ) {
        let (load, topology) = (load(&[&counts]), topology(5, 5, 1));
        let all = all_placements(&topology);
        let running = start.get(&all);
        let within_reach = all.iter().filter(|p| p.moves_from(running) <= budget);
        let best = within_reach.map(|p| balance(p, &load)).fold(0.0, f64::max);
        prop_assert!(balance(&replan(&load, &topology, running, Some(budget)).unwrap(), &load) > best - 2e-4);
    }
}
