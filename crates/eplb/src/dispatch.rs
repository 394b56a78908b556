//! Static dispatch: the replica to which each rank sends an expert's tokens.

use std::cmp::Reverse;

use crate::{Error, Expert, Gpu, LayerMap, Slot};

/// One layer's dispatch tables, for all ranks. Every rank computes the same ones.
///
/// An expert's replicas get equal shares of the live ranks, as the planner assumes. Within its
/// share, a replica serves its own GPU first and then its node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StaticDispatch {
    map: LayerMap,
    /// Per expert, where its run of one slot per rank starts in `choices`, if it has replicas.
    runs: Vec<Option<u32>>,
    choices: Vec<Slot>,
}

impl StaticDispatch {
    /// Builds the tables. With the layer's `counts`, ranks that do not divide evenly among an
    /// expert's replicas go to the GPUs with the least load.
    pub fn new(map: &LayerMap, counts: Option<&[f64]>) -> Result<Self, Error> {
        let equal = vec![1.0; map.experts()];
        let counts = counts.unwrap_or(&equal);
        Error::check_same("experts", map.experts(), counts.len())?;
        let topology = map.topology();
        let ranks: Vec<_> = topology.live_gpus().map(|gpu| (gpu, topology.node_of(gpu))).collect();
        let mut replicated: Vec<_> =
            map.all_experts().filter(|&e| map.replicas(e).len() > 1).collect();
        replicated.sort_by_key(|expert| Reverse(counts[expert.index()].to_bits()));
        let mut quotas = quotas(map, counts, &replicated, ranks.len());

        let (mut runs, mut choices) = (vec![None; map.experts()], Vec::new());
        let mut run = vec![None; topology.gpus()];
        for expert in replicated {
            let replicas = map.replicas(expert);
            run.fill(None);
            let mut serve = |slot: Slot, ranks: &mut dyn Iterator<Item = Gpu>| {
                while quotas[slot.index()] > 0 {
                    let Some(rank) = ranks.next() else { break };
                    if run[rank.index()].is_none() {
                        run[rank.index()] = Some(slot);
                        quotas[slot.index()] -= 1;
                    }
                }
            };
            for &slot in replicas {
                serve(slot, &mut std::iter::once(topology.gpu_of(slot)));
            }
            for &slot in replicas {
                let node = topology.node_of(topology.gpu_of(slot));
                let from = &ranks[ranks.partition_point(|rank| rank.1 < node)..];
                serve(slot, &mut from.iter().take_while(|rank| rank.1 == node).map(|rank| rank.0));
            }
            let mut anywhere = ranks.iter().map(|rank| rank.0);
            replicas.iter().for_each(|&slot| serve(slot, &mut anywhere));
            runs[expert.index()] = Some(choices.len() as u32);
            // Dead ranks send nothing, but their tables should still be valid.
            choices.extend(run.iter().map(|slot| slot.unwrap_or(replicas[0])));
        }
        Ok(Self { map: map.clone(), runs, choices })
    }

    /// Where `rank` sends tokens for `expert`. Panics on an id that the layer does not have.
    #[inline]
    pub fn slot(&self, rank: Gpu, expert: Expert) -> Slot {
        match self.runs[expert.index()] {
            Some(start) => {
                self.choices[start as usize..][..self.map.topology().gpus()][rank.index()]
            }
            None => self.map.replicas(expert)[0],
        }
    }

    /// `rank`'s table: the slot for each expert.
    pub fn table(&self, rank: Gpu) -> impl Iterator<Item = Slot> + '_ {
        self.map.all_experts().map(move |expert| self.slot(rank, expert))
    }

    /// The balancedness that these tables deliver when all live ranks send alike.
    pub fn balancedness(&self, counts: &[f64]) -> Option<f64> {
        let topology = self.map.topology();
        let ranks = topology.live_gpus().count() as f64;
        let mut loads = vec![0.0; topology.gpus()];
        for (expert, count) in self.map.all_experts().zip(counts) {
            for rank in topology.live_gpus() {
                loads[topology.gpu_of(self.slot(rank, expert)).index()] += count / ranks;
            }
        }
        topology.balancedness(loads.into_iter())
    }
}

/// How many ranks each slot serves. Those of one expert differ by at most one.
fn quotas(map: &LayerMap, counts: &[f64], heaviest_first: &[Expert], ranks: usize) -> Vec<usize> {
    let topology = map.topology();
    let gpu = |slot: Slot| topology.gpu_of(slot).index();
    let mut loads = map.gpu_loads(counts);
    let mut quotas = vec![0; topology.slots()];
    let mut lightest_first = Vec::new();
    // The second round corrects the choices made before the lighter experts had been dealt.
    for round in 0..2 {
        for &expert in heaviest_first {
            let replicas = map.replicas(expert);
            let per_rank = counts[expert.index()] / ranks as f64;
            for &slot in replicas {
                let even = ranks as f64 / replicas.len() as f64;
                loads[gpu(slot)] -=
                    per_rank * if round == 0 { even } else { quotas[slot.index()] as f64 };
            }
            lightest_first.clear();
            lightest_first.extend_from_slice(replicas);
            lightest_first.sort_by(|&a, &b| loads[gpu(a)].total_cmp(&loads[gpu(b)]));
            for (nth, &slot) in lightest_first.iter().enumerate() {
                quotas[slot.index()] =
                    ranks / replicas.len() + usize::from(nth < ranks % replicas.len());
                loads[gpu(slot)] += per_rank * quotas[slot.index()] as f64;
            }
        }
    }
    quotas
}
