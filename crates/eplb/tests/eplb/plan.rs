use batchloom_eplb::{Error, Expert, Gpu, Load, Placement, plan, replan};
use proptest::prelude::*;

use crate::support::{balance, case, drifting, load, placement, shared_replicas, topology};

#[test]
fn replicas_never_share_a_gpu_even_without_load() {
    for counts in [[90.0, 4.0, 3.0, 3.0], [0.0; 4]] {
        assert_eq!(shared_replicas(&plan(&load(&[&counts]), &topology(6, 2, 1)).unwrap()), 0);
    }
}

#[test]
fn an_idle_window_spreads_the_spare_slots() {
    let placement = plan(&load(&[&[0.0; 8]]), &topology(16, 8, 1)).unwrap();
    assert!((0..8).all(|expert| placement.layers()[0].replicas(Expert(expert)).len() == 2));
}

#[test]
fn a_steady_load_moves_nothing_and_a_shift_keeps_to_its_budget() {
    let topology = topology(10, 5, 1);
    let first = load(&[&[90.0, 40.0, 30.0, 20.0, 9.0, 8.0, 5.0, 1.0]]);
    let shifted = load(&[&[9.0, 40.0, 3.0, 20.0, 90.0, 8.0, 55.0, 1.0]]);
    let running = plan(&first, &topology).unwrap();
    assert_eq!(replan(&first, &topology, &running, None).unwrap(), running);
    let next = replan(&shifted, &topology, &running, Some(2)).unwrap();
    assert!(next.moves_from(&running) <= 2);
    assert!(balance(&next, &shifted) > balance(&running, &shifted));
}

#[test]
fn a_scarce_move_goes_to_the_layer_that_gains_most() {
    let topology = topology(4, 4, 1);
    let running = placement(&topology, 3, &[&[0, 0, 1, 2], &[0, 0, 1, 2]]);
    let load = load(&[&[10.0, 11.0, 1.0], &[1.0, 20.0, 1.0]]);
    let next = replan(&load, &topology, &running, Some(1)).unwrap();
    assert_eq!(next.layers()[0], running.layers()[0]);
    assert_eq!(next.layers()[1].replicas(Expert(1)).len(), 2);
}

#[test]
fn a_drift_moves_a_small_share_of_a_large_model() {
    let [earlier, later] = drifting(4);
    let grouped = topology(288, 32, 4).with_groups(8).unwrap();
    for topology in [grouped, topology(288, 32, 4), topology(288, 72, 9), topology(288, 144, 18)] {
        let (running, fresh) =
            (plan(&earlier, &topology).unwrap(), plan(&later, &topology).unwrap());
        let next = replan(&later, &topology, &running, None).unwrap();
        assert!(next.moves_from(&running) * 5 <= 4 * 288, "{topology:?}");
        assert!(balance(&next, &later) > balance(&fresh, &later) - 0.025, "{topology:?}");
        assert_eq!(replan(&later, &topology, &next, None).unwrap(), next);
    }
}

#[test]
fn a_thousand_ranks_are_planned_and_replanned() {
    let [earlier, later] = drifting(1);
    for (slots, least) in [(1024, 0.86), (2048, 0.96), (4096, 0.99)] {
        let topology = topology(slots, 1024, 128);
        let running = plan(&earlier, &topology).unwrap();
        let next = replan(&later, &topology, &running, None).unwrap();
        assert!(balance(&running, &earlier).min(balance(&next, &later)) > least, "{slots}");
        assert!(next.moves_from(&running) * 3 < slots && shared_replicas(&next) == 0, "{slots}");
        let frugal = replan(&later, &topology, &running, Some(10)).unwrap();
        assert!(frugal.moves_from(&running) <= 10);
        assert!(balance(&frugal, &later) > balance(&running, &later), "{slots}");
    }
}

#[test]
fn a_lost_gpu_moves_little_and_leaves_empty_slots() {
    let [load, _] = drifting(4);
    for topology in [topology(288, 32, 4).with_groups(8).unwrap(), topology(288, 32, 4)] {
        let running = plan(&load, &topology).unwrap();
        let lame = topology.clone().with_dead([Gpu(9)]).unwrap();
        let next = replan(&load, &lame, &running, None).unwrap();
        assert!(next.moves_from(&running) * 8 <= 4 * 288);
        for map in next.layers() {
            assert_eq!(map.slot_to_expert()[81..90], [None; 9]);
            // The node is left with 63 slots for 64 experts.
            assert_eq!(map.spilled().len(), usize::from(topology.groups().is_some()));
        }
        let error = replan(&load, &lame, &running, Some(1)).unwrap_err();
        assert!(matches!(error, Error::TooFewMoves { allowed: 1, .. }));
        let revived = replan(&load, &topology, &next, None).unwrap();
        assert!(revived.layers().iter().all(|map| map.spilled().is_empty()));
    }
}

#[test]
fn the_groups_of_a_dead_node_move_whole_if_they_fit() {
    let topology = topology(12, 3, 3).with_groups(3).unwrap().with_dead([Gpu(0)]).unwrap();
    let placement = plan(&load(&[&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]]), &topology).unwrap();
    assert_eq!(placement.layers()[0].spilled(), []);
}

#[test]
fn a_node_too_small_for_its_only_group_keeps_part_of_it() {
    let topology = topology(8, 8, 2).with_groups(2).unwrap().with_dead([0, 1, 2].map(Gpu)).unwrap();
    let placement = plan(&load(&[&[1.0, 2.0, 3.0, 4.0]]), &topology).unwrap();
    assert_eq!(placement.layers()[0].spilled().len(), 1);
}

#[test]
fn doubled_replicas_are_parted_when_that_costs_no_balance() {
    let topology = topology(6, 2, 1);
    let running = placement(&topology, 4, &[&[0, 0, 1, 2, 2, 3]]);
    let next = replan(&load(&[&[1.0; 4]]), &topology, &running, None).unwrap();
    assert_eq!(shared_replicas(&next), 0);
}

#[test]
fn extreme_counts_are_planned_like_any_others() {
    let topology = topology(16, 4, 1);
    let ordinary: Vec<_> = (0..12).map(f64::from).collect();
    let expected = plan(&load(&[&ordinary]), &topology).unwrap();
    for scale in [2f64.powi(-1000), 2f64.powi(1000)] {
        let mut counts: Vec<_> = ordinary.iter().map(|count| count * scale).collect();
        counts[0] = -0.0;
        assert_eq!(plan(&load(&[&counts]), &topology).unwrap(), expected);
    }
}

fn layer_balances(placement: &Placement, load: &Load) -> Vec<f64> {
    let layers = placement.layers().iter().zip(load.rows());
    layers.map(|(map, counts)| map.balancedness(counts).unwrap_or(1.0)).collect()
}

proptest! {
    #[test]
    fn a_plan_is_clean_and_stays_put(case in case()) {
        let (load, topology) = (&case.loads[0], &case.topology);
        let placement = plan(load, topology).unwrap();
        prop_assert_eq!(&placement, &plan(load, topology).unwrap());
        let choice = load.experts() / topology.groups().map_or(1, |_| topology.nodes());
        let forced = topology.slots_per_gpu().saturating_sub(choice) * topology.gpus();
        for map in placement.layers() {
            prop_assert_eq!(map.shared_replicas(), forced);
            prop_assert_eq!(map.spilled(), []);
        }
        prop_assert_eq!(&replan(load, topology, &placement, None).unwrap(), &placement);
    }

    #[test]
    fn a_replan_keeps_its_budget_and_harms_no_layer(
        case in case(),
        budget in proptest::option::of(0..12usize),
        from_a_plan: bool,
    ) {
        let [earlier, load] = &case.loads;
        let running = if from_a_plan { plan(earlier, &case.topology).unwrap() } else { case.placements[0].clone() };
        let next = replan(load, &case.topology, &running, budget).unwrap();
        prop_assert!(next.moves_from(&running) <= budget.unwrap_or(usize::MAX));
        let (before, after) = (layer_balances(&running, load), layer_balances(&next, load));
        for layer in load.busy_layers() {
            let (old, new) = (&running.layers()[layer], &next.layers()[layer]);
            prop_assert!(after[layer] > before[layer] - 1e-6 || !old.spilled().is_empty());
            prop_assert!(budget.is_some() || new.spilled().is_empty());
            prop_assert!(new.shared_replicas() <= old.shared_replicas() || !old.spilled().is_empty());
            // An expert that stays on its GPU keeps a slot that it had.
            for (slot, expert) in new.slot_to_expert().iter().enumerate() {
                let on_gpu = case.topology.slots_of(Gpu((slot / case.topology.slots_per_gpu()) as u32));
                let mut had = on_gpu.filter(|&slot| old.slot_to_expert()[slot] == *expert).peekable();
                prop_assert!(had.peek().is_none() || had.any(|slot| new.slot_to_expert()[slot] == *expert));
            }
        }
    }

    #[test]
    fn dead_gpus_spill_no_more_than_they_must(case in case(), budget in 0..30usize) {
        let (load, lame) = (&case.loads[0], &case.lame);
        let running = plan(&case.loads[1], &case.topology).unwrap();
        let live = |node| lame.live_gpus().filter(|&gpu| lame.node_of(gpu) == node).count();
        let short = |node| (load.experts() / lame.nodes()).saturating_sub(live(node) * lame.slots_per_gpu());
        let forced: usize = (0..lame.nodes()).map(short).sum();
        let recovered = replan(load, lame, &running, None).unwrap();
        for placement in [&plan(load, lame).unwrap(), &recovered] {
            prop_assert_eq!(placement.topology(), lame);
            prop_assert!(placement.layers().iter().all(|map| map.spilled().len() <= forced));
        }
        for start in [&running, &case.placements[0]] {
            match replan(load, lame, start, Some(budget)) {
                Ok(next) => prop_assert!(next.moves_from(start) <= budget),
                Err(Error::TooFewMoves { needed, .. }) => {
                    prop_assert_eq!(replan(load, lame, start, Some(needed)).unwrap().moves_from(start), needed);
                }
                Err(error) => prop_assert!(false, "{error}"),
            }
        }
        prop_assert!(replan(load, lame, &recovered, Some(0)).is_ok());
        prop_assert!(replan(load, &case.topology, &recovered, None).is_ok());
    }
}
