use std::collections::{BTreeMap, VecDeque};

use batchloom_eplb::{Expert, Gpu, LayerMap, Slot, Source, Transfers, plan};
use proptest::prelude::*;

use crate::support::{case, placement, topology};

#[test]
fn each_slot_takes_the_nearest_source() {
    let topology = topology(12, 4, 2);
    let old = placement(&topology, 8, &[&[0, 1, 2, 3, 4, 5, 3, 6, 7, 0, 0, 0]]);
    let new = placement(&topology, 8, &[&[0, 2, 1, 3, 6, 6, 4, 5, 7, 3, 0, 0]]);
    let transfers = Transfers::new(&old.layers()[0], &new.layers()[0]).unwrap();
    let (keep, local, remote) =
        (Source::Keep, |s| Source::Local(Slot(s)), |s| Source::Remote(Slot(s)));
    let shared = Source::Shared(Slot(4));
    let expected = [
        keep,
        local(2),
        local(1),
        keep,
        remote(7),
        shared,
        remote(4),
        remote(5),
        keep,
        remote(6),
        keep,
        keep,
    ];
    assert_eq!(transfers.sources(), expected);
}

#[test]
fn holders_share_the_sending() {
    let topology = topology(7, 7, 1);
    let old = placement(&topology, 2, &[&[0, 0, 1, 1, 1, 1, 1]]);
    let new = placement(&topology, 2, &[&[0, 0, 0, 0, 0, 0, 1]]);
    let transfers = Transfers::new(&old.layers()[0], &new.layers()[0]).unwrap();
    assert_eq!([0, 1].map(|rank| transfers.sends(Gpu(rank)).count()), [2, 2]);
}

/// Runs the transfers as separate ranks would, over ordered links that carry no labels.
fn run_on_ranks(current: &LayerMap, transfers: &Transfers) -> Vec<Option<Expert>> {
    let (old, target) = (current.slot_to_expert(), transfers.target());
    let topology = target.topology();
    let mut links = BTreeMap::<_, VecDeque<_>>::new();
    for rank in topology.live_gpus() {
        for message in transfers.sends(rank) {
            links
                .entry((rank, topology.gpu_of(message.to)))
                .or_default()
                .push_back(old[message.from.index()]);
        }
    }
    let mut new = vec![None; old.len()];
    for rank in topology.live_gpus() {
        for message in transfers.receives(rank) {
            let link =
                links.get_mut(&(topology.gpu_of(message.from), rank)).expect("a live sender");
            new[message.to.index()] = link.pop_front().unwrap();
        }
        let own =
            |slot: Slot| Some(slot.index()).filter(|_| topology.gpu_of(slot) == rank).unwrap();
        for slot in topology.slots_of(rank) {
            new[slot] = match transfers.sources()[slot] {
                Source::Keep => old[slot],
                Source::Local(from) => old[own(from)],
                Source::Shared(first) => new[own(first)],
                Source::Remote(_) => new[slot],
                Source::Reload => {
                    let expert = target.slot_to_expert()[slot].unwrap();
                    assert!(
                        current
                            .replicas(expert)
                            .iter()
                            .all(|&s| !topology.is_live(topology.gpu_of(s)))
                    );
                    Some(expert)
                }
            };
        }
    }
    assert!(links.values().all(VecDeque::is_empty));
    new
}

proptest! {
    #[test]
    fn any_transfer_plan_yields_exactly_its_target(case in case()) {
        let current = &case.placements[0].layers()[0];
        for target in [&case.placements[1], &plan(&case.loads[0], &case.lame).unwrap()] {
            let (target, topology) = (&target.layers()[0], target.topology());
            let transfers = Transfers::new(current, target).unwrap();
            prop_assert_eq!(run_on_ranks(current, &transfers), target.slot_to_expert());

            let alive = |(slot, held): (u32, &Option<Expert>)| held.filter(|_| topology.is_live(topology.gpu_of(Slot(slot))));
            let mut weights: Vec<_> = (0..).zip(current.slot_to_expert()).map(alive).collect();
            transfers.apply(&mut weights, Some).unwrap();
            prop_assert_eq!(weights, target.slot_to_expert());

            let reloads = transfers.sources().iter().filter(|&&source| source == Source::Reload).count();
            prop_assert_eq!(transfers.messages().len() + reloads, target.moves_from(current));
            for message in transfers.messages() {
                let gpu = |slot| topology.gpu_of(slot);
                let near = |&slot: &Slot| topology.is_live(gpu(slot)) && topology.node_of(gpu(slot)) == topology.node_of(gpu(message.to));
                prop_assert!(near(&message.from) || !current.replicas(message.expert).iter().any(near));
            }
        }
    }
}
