//! Static dispatch: the replica to which each rank sends an expert's tokens.

use std::{cmp::Reverse, collections::VecDeque, ops::Range};

use crate::{Error, Expert, Gpu, LayerMap, Slot, Topology};

/// One layer's dispatch tables, for all ranks. Every rank computes the same ones.
///
/// An expert's replicas get equal shares of the live ranks, as the planner assumes. Within its
/// share, a replica serves its own GPU first and then its node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StaticDispatch {
    map: LayerMap,
    /// Per GPU, how many live ones come before it: its place among the ranks that send.
    places: Vec<u32>,
    /// `runs[starts[e]..starts[e + 1]]` are expert `e`'s, in order.
    starts: Vec<u32>,
    runs: Vec<Run>,
}

/// The ranks from this place up to the next run's use this slot. Runs keep the size, and the time
/// to build it, in proportion to the slots and not to experts times ranks.
type Run = (u32, Slot);

impl StaticDispatch {
    /// Builds the tables. With the layer's `counts`, ranks that do not divide evenly among an
    /// expert's replicas go to the GPUs with the least load.
    pub fn new(map: &LayerMap, counts: Option<&[f64]>) -> Result<Self, Error> {
        let equal = vec![1.0; map.experts()];
        let counts = counts.unwrap_or(&equal);
        Error::check_same("experts", map.experts(), counts.len())?;
        let topology = map.topology();
        let mut places = vec![0];
        for gpu in 0..topology.gpus() {
            places.push(places[gpu] + u32::from(topology.is_live(Gpu(gpu as u32))));
        }
        let mut replicated: Vec<_> =
            map.all_experts().filter(|&e| map.replicas(e).len() > 1).collect();
        replicated.sort_by_key(|expert| Reverse(counts[expert.index()].to_bits()));
        let quotas = quotas(map, counts, &replicated, topology.live_gpus().count());

        let mut dealer = Dealer {
            topology,
            places: &places,
            quotas,
            runs: Vec::new(),
            near: VecDeque::new(),
            far: VecDeque::new(),
        };
        let mut starts = vec![0];
        for expert in map.all_experts() {
            match map.replicas(expert) {
                &[only] => dealer.runs.push((0, only)),
                replicas => dealer.deal(replicas),
            }
            starts.push(dealer.runs.len() as u32);
        }
        let runs = dealer.runs;
        places.pop();
        Ok(Self { map: map.clone(), places, starts, runs })
    }

    fn runs_of(&self, expert: Expert) -> &[Run] {
        &self.runs[self.starts[expert.index()] as usize..self.starts[expert.index() + 1] as usize]
    }

    /// Where `rank` sends tokens for `expert`. Panics on an id that the layer does not have.
    #[inline]
    pub fn slot(&self, rank: Gpu, expert: Expert) -> Slot {
        let (runs, place) = (self.runs_of(expert), self.places[rank.index()]);
        runs[runs[1..].partition_point(|run| run.0 <= place)].1
    }

    /// `rank`'s table: the slot for each expert.
    pub fn table(&self, rank: Gpu) -> impl Iterator<Item = Slot> + '_ {
        self.map.all_experts().map(move |expert| self.slot(rank, expert))
    }

    /// The balancedness that these tables deliver when all live ranks send alike.
    pub fn balancedness(&self, counts: &[f64]) -> Option<f64> {
        let topology = self.map.topology();
        let ranks = topology.live_gpus().count() as u32;
        let mut loads = vec![0.0; topology.gpus()];
        for (expert, count) in self.map.all_experts().zip(counts) {
            let mut end = ranks;
            for &(start, slot) in self.runs_of(expert).iter().rev() {
                let share = f64::from(end - start) / f64::from(ranks);
                loads[topology.gpu_of(slot).index()] += count * share;
                end = start;
            }
        }
        topology.balancedness(loads.into_iter())
    }
}

/// Hands the live ranks out to replicas, nearest first.
struct Dealer<'a> {
    topology: &'a Topology,
    places: &'a [u32],
    /// How many more ranks each slot is to serve.
    quotas: Vec<usize>,
    runs: Vec<Run>,
    /// Places that have no replica yet: on the node at hand, and on the nodes before it.
    near: VecDeque<Range<u32>>,
    far: VecDeque<Range<u32>>,
}

impl Dealer<'_> {
    fn deal(&mut self, replicas: &[Slot]) {
        let (topology, first_run) = (self.topology, self.runs.len());
        let node = |slot| topology.node_of(topology.gpu_of(slot));
        let node_start = |node: usize| self.places[node * (topology.gpus() / topology.nodes())];
        let mut next = 0;
        for local in replicas.chunk_by(|&a, &b| node(a) == node(b)) {
            let (start, end) = (node_start(node(local[0])), node_start(node(local[0]) + 1));
            self.far.push_back(next..start);
            next = start;
            for &slot in local {
                let own = self.places[topology.gpu_of(slot).index()];
                if own >= next && self.quotas[slot.index()] > 0 {
                    self.quotas[slot.index()] -= 1;
                    self.runs.push((own, slot));
                    self.near.push_back(next..own);
                    next = own + 1;
                }
            }
            self.near.push_back(next..end);
            next = end;
            serve(local, &mut self.near, &mut self.quotas, &mut self.runs);
            self.far.append(&mut self.near);
        }
        self.far.push_back(next..node_start(topology.nodes()));
        serve(replicas, &mut self.far, &mut self.quotas, &mut self.runs);
        self.far.clear();
        self.runs[first_run..].sort_unstable();
    }
}

/// Gives each slot the first places of `open`, until it has its quota.
fn serve(
    slots: &[Slot],
    open: &mut VecDeque<Range<u32>>,
    quotas: &mut [usize],
    runs: &mut Vec<Run>,
) {
    for &slot in slots {
        let quota = &mut quotas[slot.index()];
        while *quota > 0 {
            let Some(places) = open.front_mut() else { return };
            let taken = places.len().min(*quota);
            if taken == 0 {
                open.pop_front();
                continue;
            }
            runs.push((places.start, slot));
            places.start += taken as u32;
            *quota -= taken;
        }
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
