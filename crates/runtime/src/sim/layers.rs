//! The simulated model's choices and hidden states, each a function of a token's prefix.

use batchloom_capturer::{Kind, Layout, hidden::Tap};
use batchloom_eplb::{Expert, Gpu, Placement, Topology, Transfers};
use batchloom_prefix_cache::Token;

use super::{
    SimError,
    chain::{self, Hash, scramble},
};
use crate::{Capture, Hooks, Model};

const LAYERS: usize = 4;
/// Layer 0 is dense.
const FIRST_MOE_LAYER: usize = 1;
const TOP_K: usize = 2;
const EXPERTS: u32 = 64;
const GPUS: u32 = 8;
const SLOTS: usize = 72;
const HIDDEN_SIZE: usize = 2;

/// What a token's choices depend on.
#[derive(Debug, Clone, Copy)]
pub(super) struct Prefix {
    pub hash: Hash,
    pub first_token: Token,
    pub position: u32,
}

impl Prefix {
    /// Skewed towards a few experts that the first token picks, so the load follows the topics.
    #[inline]
    fn experts(self, layer: usize) -> [i32; TOP_K] {
        let (bits, favourite) =
            (scramble(self.hash, layer as u32), scramble(self.first_token, layer as u32));
        let skewed = |bits: u32, range: u32| ((bits & 0x3FF).pow(2) * range) >> 20;
        let first = favourite.wrapping_add(skewed(bits, EXPERTS));
        let second = first.wrapping_add(1 + skewed(bits >> 10, EXPERTS - 1));
        [first, second].map(|expert| (expert % EXPERTS) as i32)
    }

    /// Earlier positions, or -1 where there are too few.
    fn attended(self, layer: usize) -> [i32; TOP_K] {
        let far = (u64::from(scramble(self.hash, layer as u32)) * u64::from(self.position)) >> 32;
        [self.position as i32, if self.position == 0 { -1 } else { far as i32 }]
    }

    fn choices(self, capture: Capture, layer: usize) -> [i32; TOP_K] {
        match capture {
            Capture::Experts if layer < FIRST_MOE_LAYER => [0; TOP_K],
            Capture::Experts => self.experts(layer),
            Capture::Indexer => self.attended(layer),
        }
    }

    fn hidden(self, layer: usize) -> [f32; HIDDEN_SIZE] {
        [(scramble(self.hash, layer as u32) >> 8) as f32, self.position as f32]
    }
}

fn prefixes(tokens: &[Token]) -> impl Iterator<Item = Prefix> {
    let prefix = |(hash, position)| Prefix { hash, first_token: tokens[0], position };
    chain::hashes(tokens).zip(0..).map(prefix)
}

/// The `[tokens, layers, k]` values that a [`SimWorker`](super::SimWorker) chooses for `tokens`.
pub fn expected_rows(tokens: &[Token], capture: Capture) -> Vec<i32> {
    let row = |prefix: Prefix| std::array::from_fn(|layer| prefix.choices(capture, layer));
    prefixes(tokens).map(row).collect::<Vec<[_; LAYERS]>>().into_flattened().into_flattened()
}

/// The `[tokens, hidden size]` input of `layer` that a [`SimWorker`](super::SimWorker) gives `tokens`.
pub fn expected_hidden(tokens: &[Token], layer: usize) -> Vec<f32> {
    prefixes(tokens).flat_map(|prefix| prefix.hidden(layer)).collect()
}

fn placement() -> Option<Placement> {
    Placement::trivial(&Topology::new(SLOTS, GPUS as usize, 1).ok()?, LAYERS, EXPERTS as usize).ok()
}

pub(super) fn model() -> Model {
    Model {
        name: "the simulated model".into(),
        layers: LAYERS,
        hidden_size: HIDDEN_SIZE,
        routed_experts: Layout::routed_experts(LAYERS, FIRST_MOE_LAYER..LAYERS, TOP_K, EXPERTS)
            .ok(),
        indexer: Layout::indexer(LAYERS, TOP_K, i32::MAX as u32).ok(),
        placement: placement(),
        ..Model::default()
    }
}

#[derive(Debug)]
pub(super) struct Layers {
    /// Stand-ins for the weights in each layer's slots: the expert's own number.
    weights: Vec<Vec<Option<Expert>>>,
    /// The step's tokens, if any hook wants them.
    pub prefixes: Vec<Prefix>,
    choices: Vec<[i32; TOP_K]>,
}

impl Default for Layers {
    fn default() -> Self {
        let weights = placement()
            .iter()
            .flat_map(Placement::layers)
            .map(|it| it.slot_to_expert().to_vec())
            .collect();
        Self { weights, prefixes: Vec::new(), choices: Vec::new() }
    }
}

impl Layers {
    pub(super) fn forward(&mut self, hooks: &mut Hooks<'_>) -> Result<(), SimError> {
        let captured = hooks.topk.as_ref().map(|capturer| capturer.layout().kind());
        for layer in 0..LAYERS {
            if let Some(hidden) = hooks.hidden.as_deref_mut() {
                let states: Vec<_> = self.prefixes.iter().flat_map(|it| it.hidden(layer)).collect();
                batchloom_capturer::hidden::hook(Some(hidden), Tap::Input(layer), states);
            }
            if captured == Some(Kind::Indexer) {
                self.choose(Capture::Indexer, layer);
                batchloom_capturer::hook(
                    hooks.topk.as_deref_mut(),
                    layer,
                    self.choices.as_flattened(),
                    TOP_K,
                );
            }
            let capturer =
                hooks.topk.as_deref_mut().filter(|_| captured == Some(Kind::RoutedExperts));
            if layer < FIRST_MOE_LAYER || (capturer.is_none() && hooks.experts.is_none()) {
                continue;
            }
            self.choose(Capture::Experts, layer);
            batchloom_capturer::hook(capturer, layer, self.choices.as_flattened(), TOP_K);
            let Some(manager) = hooks.experts.as_deref_mut() else { continue };
            // The ranks take turns at the tokens, and each uses its own dispatch table.
            let mut tokens = [[0; EXPERTS as usize]; GPUS as usize];
            for (choices, prefix) in self.choices.iter().zip(&self.prefixes) {
                choices.iter().for_each(|&expert| {
                    tokens[(prefix.position % GPUS) as usize][expert as usize] += 1
                });
            }
            for (rank, tokens) in (0..).zip(tokens) {
                for (expert, count) in (0..).zip(tokens).filter(|&(_, count)| count > 0) {
                    let slot = manager.dispatch()[layer].slot(Gpu(rank), Expert(expert));
                    if self.weights[layer][slot.index()] != Some(Expert(expert)) {
                        return Err(SimError::WrongExpert { layer, expert, slot: slot.0 });
                    }
                    manager.counts_mut()[layer * SLOTS + slot.index()] += count;
                }
            }
        }
        Ok(())
    }

    fn choose(&mut self, capture: Capture, layer: usize) {
        self.choices.clear();
        self.choices.extend(self.prefixes.iter().map(|prefix| prefix.choices(capture, layer)));
    }

    pub(super) fn move_experts(
        &mut self,
        layer: usize,
        transfers: &Transfers,
    ) -> Result<(), batchloom_eplb::Error> {
        transfers.apply(self.weights.get_mut(layer).map_or(&mut [], Vec::as_mut_slice), Some)
    }
}
