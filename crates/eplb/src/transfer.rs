//! How a layer's weights get from one placement to the next.

use crate::{Error, Expert, Gpu, LayerMap, Slot};

/// Where a slot's new weights come from. Slots named here are read as they were before the change.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    /// The slot has them already, or its GPU is dead.
    Keep,
    /// Copied from this slot of the same GPU.
    Local(Slot),
    /// Received from this slot of another GPU.
    Remote(Slot),
    /// The same as what this earlier slot of the same GPU receives or reloads.
    Shared(Slot),
    /// No live GPU has the expert, so it is read from the checkpoint.
    Reload,
}

/// One expert's weights, sent from one GPU to another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Message {
    /// Whose weights they are.
    pub expert: Expert,
    /// The slot that receives them.
    pub to: Slot,
    /// The slot that sends them.
    pub from: Slot,
}

/// One layer's transfers, for all ranks. Every rank computes the same ones.
///
/// A rank posts its [`sends`](Self::sends) and [`receives`](Self::receives), stages what arrives and
/// what it copies locally, waits for all of it, and only then writes its slots. So cycles are safe.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Transfers {
    target: LayerMap,
    sources: Vec<Source>,
    messages: Vec<Message>,
}

impl Transfers {
    /// Plans the change. GPUs that are dead in `target`'s topology neither send nor receive.
    pub fn new(current: &LayerMap, target: &LayerMap) -> Result<Self, Error> {
        let topology = target.topology();
        Error::check_same("slots", current.topology().slots(), topology.slots())?;
        Error::check_same("GPUs", current.topology().gpus(), topology.gpus())?;
        Error::check_same("experts", current.experts(), target.experts())?;
        let gpu = |slot| topology.gpu_of(slot);
        let mut sources = vec![Source::Keep; topology.slots()];
        let mut messages = Vec::new();
        for expert in target.all_experts() {
            let holders = current.replicas(expert);
            let mut last_fetched = None;
            for &to in target.replicas(expert).iter().filter(|to| !holders.contains(to)) {
                sources[to.index()] = if let Some(&from) =
                    holders.iter().find(|&&s| gpu(s) == gpu(to))
                {
                    Source::Local(from)
                } else if let Some(first) = last_fetched.filter(|&first| gpu(first) == gpu(to)) {
                    Source::Shared(first)
                } else {
                    last_fetched = Some(to);
                    let sender = holders.iter().find(|&&slot| topology.is_live(gpu(slot)));
                    messages.extend(sender.map(|&from| Message { expert, to, from }));
                    Source::Reload
                };
            }
        }

        // Experts with one holder leave no choice, so they are counted before the others choose.
        messages.sort_by_key(|message| current.replicas(message.expert).len());
        let (mut by_slot, mut by_gpu) = (vec![0; topology.slots()], vec![0; topology.gpus()]);
        for message in &mut messages {
            let node = topology.node_of(gpu(message.to));
            let holders = current.replicas(message.expert).iter().copied();
            let nearest_idlest =
                holders.filter(|&slot| topology.is_live(gpu(slot))).min_by_key(|&slot| {
                    (
                        topology.node_of(gpu(slot)) != node,
                        by_gpu[gpu(slot).index()],
                        by_slot[slot.index()],
                    )
                });
            message.from = nearest_idlest.unwrap_or(message.from);
            by_slot[message.from.index()] += 1;
            by_gpu[gpu(message.from).index()] += 1;
            sources[message.to.index()] = Source::Remote(message.from);
        }
        messages.sort_unstable();
        Ok(Self { target: target.clone(), sources, messages })
    }

    /// The layer once the transfers are done.
    pub fn target(&self) -> &LayerMap {
        &self.target
    }

    /// The source for each slot. A rank's own are at [`Topology::slots_of`](crate::Topology::slots_of).
    pub fn sources(&self) -> &[Source] {
        &self.sources
    }

    /// Every message, in order of expert. Both ends of a link therefore see the same order.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// What `rank` sends.
    pub fn sends(&self, rank: Gpu) -> impl Iterator<Item = &Message> {
        self.messages
            .iter()
            .filter(move |message| self.target.topology().gpu_of(message.from) == rank)
    }

    /// What `rank` receives.
    pub fn receives(&self, rank: Gpu) -> impl Iterator<Item = &Message> {
        self.messages
            .iter()
            .filter(move |message| self.target.topology().gpu_of(message.to) == rank)
    }

    /// Carries the transfers out in one address space, on one value per slot.
    pub fn apply<W: Clone>(
        &self,
        weights: &mut [W],
        mut reload: impl FnMut(Expert) -> W,
    ) -> Result<(), Error> {
        Error::check_same("slots", self.sources.len(), weights.len())?;
        let mut staged: Vec<Option<W>> = Vec::with_capacity(weights.len());
        for (source, expert) in self.sources.iter().zip(self.target.slot_to_expert()) {
            staged.push(match *source {
                Source::Keep => None,
                Source::Local(from) | Source::Remote(from) => Some(weights[from.index()].clone()),
                Source::Shared(first) => staged[first.index()].clone(),
                Source::Reload => expert.map(&mut reload),
            });
        }
        for (slot, new) in weights.iter_mut().zip(staged) {
            if let Some(new) = new {
                *slot = new;
            }
        }
        Ok(())
    }
}
