//! Which expert each slot holds, and the figures that follow from it.

use std::{cmp::Reverse, sync::Arc};

use crate::{Error, Expert, Gpu, Load, Slot, Topology, load::mean};

/// One layer's maps. Every expert has a slot, and only the slots of dead GPUs are empty.
///
/// Clones share their storage. Methods panic on an id that the layer does not have.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LayerMap {
    topology: Arc<Topology>,
    experts: Arc<[Option<Expert>]>,
    /// Slots sorted by expert; `starts[e]..starts[e + 1]` are expert `e`'s.
    slots: Arc<[Slot]>,
    starts: Arc<[u32]>,
}

impl LayerMap {
    pub(crate) fn new(
        topology: &Arc<Topology>,
        experts: usize,
        layer: usize,
        mut row: Vec<Option<Expert>>,
    ) -> Result<Self, Error> {
        Error::check_row(layer, "slots", row.len(), topology.slots())?;
        let mut starts = vec![0; experts + 1];
        for gpu in (0..topology.gpus() as u32).map(Gpu).filter(|&gpu| !topology.is_live(gpu)) {
            row[topology.slots_of(gpu)].fill(None);
        }
        for (slot, held) in row.iter().enumerate() {
            match *held {
                None if !topology.is_live(topology.gpu_of(Slot(slot as u32))) => {}
                None => return Err(Error::EmptySlot { layer, slot }),
                Some(expert) if expert.index() < experts => starts[expert.index()] += 1,
                Some(Expert(expert)) => {
                    return Err(Error::UnknownExpert { layer, slot, expert, experts });
                }
            }
        }
        if let Some(expert) = starts[..experts].iter().position(|&replicas| replicas == 0) {
            return Err(Error::Unserved { layer, expert });
        }
        for expert in 0..experts {
            starts[expert + 1] += starts[expert];
        }
        let mut slots = vec![Slot(0); starts[experts] as usize];
        for (slot, held) in row.iter().enumerate().rev() {
            if let Some(expert) = held {
                starts[expert.index()] -= 1;
                slots[starts[expert.index()] as usize] = Slot(slot as u32);
            }
        }
        let topology = Arc::clone(topology);
        Ok(Self { topology, experts: row.into(), slots: slots.into(), starts: starts.into() })
    }

    /// The topology that the layer was placed on.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// The number of logical experts.
    pub fn experts(&self) -> usize {
        self.starts.len() - 1
    }

    /// The expert in each slot.
    #[inline]
    pub fn slot_to_expert(&self) -> &[Option<Expert>] {
        &self.experts
    }

    /// The slots that hold `expert`, in order. The length is its replica count.
    #[inline]
    pub fn replicas(&self, expert: Expert) -> &[Slot] {
        &self.slots[self.starts[expert.index()] as usize..self.starts[expert.index() + 1] as usize]
    }

    /// Dynamic dispatch: the replica for a token, given a number drawn evenly from all of `u32`.
    #[inline]
    pub fn dispatch(&self, expert: Expert, random: u32) -> Slot {
        let replicas = self.replicas(expert);
        replicas[((u64::from(random) * replicas.len() as u64) >> 32) as usize]
    }

    /// Each GPU's load when every expert's count is split evenly over its replicas.
    pub fn gpu_loads(&self, counts: &[f64]) -> Vec<f64> {
        let share = |&expert: &Expert| counts[expert.index()] / self.replicas(expert).len() as f64;
        let gpus = self.experts.chunks_exact(self.topology.slots_per_gpu());
        gpus.map(|held| held.iter().flatten().map(share).sum()).collect()
    }

    /// Mean over highest load of the live GPUs, or `None` without any load.
    pub fn balancedness(&self, counts: &[f64]) -> Option<f64> {
        self.topology.balancedness(self.gpu_loads(counts).into_iter())
    }

    /// The balancedness under SGLang 1.0's dynamic dispatch of a map that it loaded from a file.
    ///
    /// A rank uses the first replica on its GPU, else the first on its node unless the node has them
    /// all, else any. All live ranks are taken to send alike.
    pub fn nearest_balancedness(&self, counts: &[f64]) -> Option<f64> {
        let topology = self.topology();
        let mut on_node = vec![0; topology.nodes()];
        topology.live_gpus().for_each(|gpu| on_node[topology.node_of(gpu)] += 1);
        let ranks: usize = on_node.iter().sum();
        let (mut loads, mut gpus) = (vec![0.0; topology.gpus()], Vec::new());
        for (expert, count) in self.all_experts().zip(counts) {
            let holders = || self.replicas(expert).iter().map(|&slot| topology.gpu_of(slot));
            gpus.clear();
            gpus.extend(holders());
            gpus.dedup();
            let (per_rank, mut others) = (count / ranks as f64, ranks);
            for local in gpus.chunk_by(|&a, &b| topology.node_of(a) == topology.node_of(b)) {
                local.iter().for_each(|gpu| loads[gpu.index()] += per_rank);
                others -= local.len();
                if local.len() < gpus.len() {
                    let neighbours = on_node[topology.node_of(local[0])] - local.len();
                    loads[local[0].index()] += per_rank * neighbours as f64;
                    others -= neighbours;
                }
            }
            let share = per_rank * others as f64 / holders().len() as f64;
            holders().for_each(|gpu| loads[gpu.index()] += share);
        }
        topology.balancedness(loads.into_iter())
    }

    /// Replicas that share a GPU with an earlier replica of their expert.
    pub fn shared_replicas(&self) -> usize {
        let gpu = |slot| self.topology.gpu_of(slot);
        let pairs = self.all_experts().flat_map(|expert| self.replicas(expert).windows(2));
        pairs.filter(|pair| gpu(pair[0]) == gpu(pair[1])).count()
    }

    /// Experts with a replica outside the node that has most of their group.
    pub fn spilled(&self) -> Vec<Expert> {
        let Some(groups) = self.topology.groups() else { return Vec::new() };
        let node_of = |&slot: &Slot| self.topology.node_of(self.topology.gpu_of(slot));
        let only_node = |expert| {
            let mut nodes = self.replicas(expert).iter().map(node_of);
            nodes.next().filter(|&first| nodes.all(|node| node == first))
        };
        let experts: Vec<_> =
            self.all_experts().map(|expert| (expert, only_node(expert))).collect();
        let mut spilled = Vec::new();
        for group in experts.chunks(experts.len() / groups) {
            let mut members = vec![0; self.topology.nodes()];
            group.iter().filter_map(|(_, node)| *node).for_each(|node| members[node] += 1);
            let home = (0..members.len()).min_by_key(|&node| Reverse(members[node]));
            spilled
                .extend(group.iter().filter(|(_, node)| *node != home).map(|(expert, _)| expert));
        }
        spilled
    }

    /// Copies of weights that GPUs must receive to get here from `previous`.
    pub fn moves_from(&self, previous: &Self) -> usize {
        let width = self.topology.slots_per_gpu();
        let mut last_seen_on = vec![usize::MAX; self.experts().max(previous.experts())];
        let mut moves = 0;
        for (gpu, (new, old)) in
            self.experts.chunks(width).zip(previous.experts.chunks(width)).enumerate()
        {
            old.iter().flatten().for_each(|expert| last_seen_on[expert.index()] = gpu);
            for expert in new.iter().flatten() {
                moves +=
                    usize::from(std::mem::replace(&mut last_seen_on[expert.index()], gpu) != gpu);
            }
        }
        moves
    }

    pub(crate) fn all_experts(&self) -> impl Iterator<Item = Expert> + use<> {
        (0..self.experts() as u32).map(Expert)
    }
}

/// The maps of every layer of a model, dense layers included. Cloning is cheap.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placement {
    layers: Vec<LayerMap>,
}

impl Placement {
    /// Takes the expert in each slot, a row per layer. What dead GPUs held is dropped.
    pub fn new<R: IntoIterator<Item: Into<Option<Expert>>>>(
        topology: &Topology,
        experts: usize,
        rows: impl IntoIterator<Item = R>,
    ) -> Result<Self, Error> {
        topology.check_fit(experts)?;
        let topology = Arc::new(topology.clone());
        let mut layers = Vec::new();
        for (layer, row) in rows.into_iter().enumerate() {
            Error::check_layers(layer + 1)?;
            let row = row.into_iter().map(Into::into).collect();
            layers.push(LayerMap::new(&topology, experts, layer, row)?);
        }
        Error::check_layers(layers.len())?;
        Ok(Self { layers })
    }

    /// The layout that engines start with: the `p`th live slot holds expert `p % experts`.
    pub fn trivial(topology: &Topology, layers: usize, experts: usize) -> Result<Self, Error> {
        topology.check_fit(experts)?;
        Error::check_layers(layers)?;
        let mut row = vec![None; topology.slots()];
        let slots = topology.live_gpus().flat_map(|gpu| topology.slots_of(gpu));
        for (nth, slot) in slots.enumerate() {
            row[slot] = Some(Expert((nth % experts) as u32));
        }
        Self::new(topology, experts, std::iter::repeat_n(row, layers))
    }

    /// The topology that every layer was placed on.
    pub fn topology(&self) -> &Topology {
        self.layers[0].topology()
    }

    /// Logical experts in a layer.
    pub fn experts(&self) -> usize {
        self.layers[0].experts()
    }

    /// Each layer's maps.
    #[inline]
    pub fn layers(&self) -> &[LayerMap] {
        &self.layers
    }

    /// [`LayerMap::balancedness`], averaged over the layers with load; `None` if there are none.
    pub fn balancedness(&self, load: &Load) -> Result<Option<f64>, Error> {
        self.check_load(load)?;
        Ok(mean(self.layers.iter().zip(load.rows()).filter_map(|(map, row)| map.balancedness(row))))
    }

    /// [`LayerMap::moves_from`], summed over the layers.
    pub fn moves_from(&self, previous: &Self) -> usize {
        self.layers.iter().zip(&previous.layers).map(|(new, old)| new.moves_from(old)).sum()
    }

    pub(crate) fn check_load(&self, load: &Load) -> Result<(), Error> {
        Error::check_same("layers", self.layers.len(), load.layers())?;
        Error::check_same("experts", self.experts(), load.experts())
    }

    /// The caller keeps one topology across the layers.
    pub(crate) fn from_layers(layers: Vec<LayerMap>) -> Self {
        Self { layers }
    }
}
