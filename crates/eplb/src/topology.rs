//! Where the slots are: GPUs, nodes, and which GPUs have been lost.

use std::ops::Range;

use crate::Error;

/// The most slots that a layer may have, over all GPUs.
pub const MAX_SLOTS: usize = 16384;
/// The most slots that one GPU may have in a layer.
pub const MAX_SLOTS_PER_GPU: usize = 1024;
/// The most layers that a model may have.
pub const MAX_LAYERS: usize = 512;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u32);

        impl $name {
            /// The id, for indexing.
            #[inline]
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    };
}

id! {
    /// A logical expert, as the router names it.
    Expert
}
id! {
    /// Room for one expert's weights in a layer, numbered across all GPUs: a physical expert.
    Slot
}
id! {
    /// A GPU, which is also its expert-parallel rank.
    Gpu
}

/// Slots fill GPUs in order, and GPUs fill nodes in order.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Topology {
    slots_per_gpu: usize,
    gpus_per_node: usize,
    groups: Option<usize>,
    live: Vec<bool>,
}

impl Topology {
    /// `slots` per layer over `gpus` live GPUs in `nodes` nodes. Any expert may go anywhere.
    pub fn new(slots: usize, gpus: usize, nodes: usize) -> Result<Self, Error> {
        if slots > MAX_SLOTS {
            return Err(Error::TooManySlots(slots));
        }
        let slots_per_gpu = divide(slots, "slots", gpus, "GPUs")?;
        if slots_per_gpu > MAX_SLOTS_PER_GPU {
            return Err(Error::TooManySlotsPerGpu(slots_per_gpu));
        }
        Ok(Self {
            slots_per_gpu,
            gpus_per_node: divide(gpus, "GPUs", nodes, "nodes")?,
            groups: None,
            live: vec![true; gpus],
        })
    }

    /// Cuts the experts into `groups` equal runs, each of which plans keep inside one node.
    pub fn with_groups(mut self, groups: usize) -> Result<Self, Error> {
        divide(groups, "expert groups", self.nodes(), "nodes")?;
        self.groups = Some(groups);
        Ok(self)
    }

    /// Marks these GPUs as dead, and all others as live.
    pub fn with_dead(mut self, dead: impl IntoIterator<Item = Gpu>) -> Result<Self, Error> {
        self.live.fill(true);
        for gpu in dead {
            Error::check_index("GPU", gpu.index(), self.gpus())?;
            self.live[gpu.index()] = false;
        }
        Ok(self)
    }

    /// Slots in a layer, those of dead GPUs included.
    pub fn slots(&self) -> usize {
        self.slots_per_gpu * self.gpus()
    }

    /// GPUs, dead ones included.
    pub fn gpus(&self) -> usize {
        self.live.len()
    }

    /// The number of nodes.
    pub fn nodes(&self) -> usize {
        self.gpus() / self.gpus_per_node
    }

    /// The number of expert groups, if they are kept inside nodes.
    pub fn groups(&self) -> Option<usize> {
        self.groups
    }

    /// Slots that each GPU has in a layer.
    pub fn slots_per_gpu(&self) -> usize {
        self.slots_per_gpu
    }

    /// Whether `gpu` exists and works.
    pub fn is_live(&self, gpu: Gpu) -> bool {
        self.live.get(gpu.index()) == Some(&true)
    }

    /// Whether any GPU has been lost.
    pub fn has_dead(&self) -> bool {
        self.live.contains(&false)
    }

    /// The GPUs that work, in order.
    pub fn live_gpus(&self) -> impl Iterator<Item = Gpu> + '_ {
        (0..self.gpus() as u32).map(Gpu).filter(|&gpu| self.is_live(gpu))
    }

    /// The GPU that has `slot`.
    pub fn gpu_of(&self, slot: Slot) -> Gpu {
        Gpu(slot.0 / self.slots_per_gpu as u32)
    }

    /// The node that has `gpu`.
    pub fn node_of(&self, gpu: Gpu) -> usize {
        gpu.index() / self.gpus_per_node
    }

    /// The indices of `gpu`'s slots in a layer's row.
    pub fn slots_of(&self, gpu: Gpu) -> Range<usize> {
        gpu.index() * self.slots_per_gpu..(gpu.index() + 1) * self.slots_per_gpu
    }

    /// Checks that a layer of this many experts can be placed.
    pub fn check_fit(&self, experts: usize) -> Result<(), Error> {
        divide(experts, "experts", self.groups.unwrap_or(1), "groups")?;
        let slots = self.live_gpus().count() * self.slots_per_gpu;
        if experts > slots { Err(Error::TooFewSlots { experts, slots }) } else { Ok(()) }
    }

    /// Mean over highest load of the live GPUs, or `None` if they have none.
    pub(crate) fn balancedness(&self, gpu_loads: impl Iterator<Item = f64>) -> Option<f64> {
        let (mut total, mut peak, mut gpus) = (0.0, 0.0f64, 0.0);
        for (load, _) in gpu_loads.zip(&self.live).filter(|(_, live)| **live) {
            (total, peak, gpus) = (total + load, peak.max(load), gpus + 1.0);
        }
        (peak > 0.0).then(|| (total / peak / gpus).min(1.0))
    }
}

fn divide(
    count: usize,
    what: &'static str,
    parts: usize,
    among: &'static str,
) -> Result<usize, Error> {
    match (count, parts) {
        (0, _) => Err(Error::Zero(what)),
        (_, 0) => Err(Error::Zero(among)),
        _ if count.is_multiple_of(parts) => Ok(count / parts),
        _ => Err(Error::Indivisible { count, what, parts, among }),
    }
}
