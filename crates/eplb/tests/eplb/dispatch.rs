use batchloom_eplb::{Expert, Gpu, Slot, StaticDispatch, plan};
use proptest::prelude::*;

use crate::support::{case, drifting, placement, topology};

#[test]
fn static_tables_deliver_the_planned_balance() {
    let [load, _] = drifting(4);
    for (topology, target) in [(topology(288, 32, 4), 0.985), (topology(288, 72, 9), 0.99)] {
        let placement = plan(&load, &topology).unwrap();
        let delivered = placement.layers().iter().zip(load.rows()).map(|(map, counts)| {
            StaticDispatch::new(map, Some(counts)).unwrap().balancedness(counts).unwrap()
        });
        let mean = delivered.sum::<f64>() / load.layers() as f64;
        assert!(mean > target, "{mean}");
    }
}

#[test]
fn a_new_plan_keeps_its_balance_when_ranks_take_the_nearest_replica() {
    let [load, _] = drifting(4);
    for (topology, target) in [(topology(288, 32, 4), 0.98), (topology(288, 72, 9), 0.99)] {
        let placement = plan(&load, &topology).unwrap();
        let layers = placement.layers().iter().zip(load.rows());
        let sum: f64 = layers.filter_map(|(map, counts)| map.nearest_balancedness(counts)).sum();
        assert!(sum / 4.0 > target, "{sum}");
    }
}

#[test]
fn the_nearest_replica_is_overloaded_when_a_node_has_some_but_not_all() {
    let nearest = |row: &[u32]| {
        let placement = placement(&topology(6, 6, 2), 4, &[row]);
        placement.layers()[0].nearest_balancedness(&[6.0, 0.0, 0.0, 0.0])
    };
    // The replicas serve 2, 1 and 3 ranks; and 2 each.
    assert_eq!(nearest(&[0, 0, 1, 2, 3, 0]), Some(1.0 / 3.0));
    assert_eq!(nearest(&[0, 0, 0, 1, 2, 3]), Some(1.0 / 2.0));
}

#[test]
fn ranks_prefer_their_own_node_until_its_replicas_have_their_share() {
    // Expert 0 has two replicas on the first node and one on the second.
    let placement = placement(&topology(6, 6, 2), 4, &[&[0, 0, 1, 2, 3, 0]]);
    let dispatch = StaticDispatch::new(&placement.layers()[0], None).unwrap();
    let slots = [0, 1, 2, 3, 4, 5].map(|rank| dispatch.slot(Gpu(rank), Expert(0)));
    assert_eq!(slots, [0, 1, 0, 5, 1, 5].map(Slot));
}

proptest! {
    #[test]
    fn the_tables_of_all_ranks_split_each_expert_evenly(case in case()) {
        let (load, lame) = (&case.loads[0], &case.lame);
        for placement in [&plan(load, lame).unwrap(), &case.placements[0]] {
            let (map, topology) = (&placement.layers()[0], placement.topology());
            let dispatch = StaticDispatch::new(map, load.rows().next()).unwrap();
            let mut served = vec![0usize; topology.slots()];
            for rank in topology.live_gpus() {
                for (expert, slot) in (0..).map(Expert).zip(dispatch.table(rank)) {
                    prop_assert_eq!(map.slot_to_expert()[slot.index()], Some(expert));
                    let is_local = |slot: &Slot| topology.gpu_of(*slot) == rank;
                    let has_own = map.shared_replicas() == 0 && map.replicas(expert).iter().any(is_local);
                    prop_assert!(is_local(&slot) || !has_own);
                    served[slot.index()] += 1;
                }
            }
            let counts = load.rows().next().unwrap();
            let slot_load = |slot: usize| served[slot] as f64 * counts[map.slot_to_expert()[slot].unwrap().index()];
            let peak = topology.live_gpus().map(|gpu| topology.slots_of(gpu).map(slot_load).sum()).fold(0.0, f64::max);
            let mean: f64 = counts.iter().sum();
            prop_assert!((dispatch.balancedness(counts).unwrap_or(0.0) * peak - mean).abs() < 1e-6);
            for replicas in (0..load.experts() as u32).map(|expert| map.replicas(Expert(expert))) {
                let ranks = || replicas.iter().map(|slot| served[slot.index()]);
                prop_assert!(ranks().max().unwrap() - ranks().min().unwrap() <= 1);
            }
        }
    }
}
