//! A mixture-of-experts layer whose weights sit in the physical slots of pretend GPUs.

use std::iter;

use anyhow::{Context, Result, ensure};
use batchloom_runtime::{
    Hooks, capturer,
    eplb::{Expert, Gpu, LayerMap, Source, Transfers},
};
use candle_core::{Device, Tensor};
use candle_nn::{VarBuilder, ops::softmax_last_dim};

use crate::{
    config::{Config, Routing},
    mlp::Mlp,
};

#[derive(Debug)]
pub(crate) struct Experts {
    layer: usize,
    top_k: usize,
    router: Tensor,
    /// Nothing here says which expert a slot holds. Only the balancer's maps do.
    slots: Vec<Mlp>,
    /// The map that the weights were loaded in. It holds for good if there is no balancer.
    loaded: LayerMap,
}

impl Experts {
    pub(crate) fn load(
        config: &Config,
        Routing { experts, top_k }: Routing,
        layer: usize,
        map: &LayerMap,
        weights: &VarBuilder<'_>,
    ) -> Result<Self> {
        let (hidden, inner) = (config.hidden_size.get(), config.intermediate_size.get());
        let gate_up = weights.get((experts, 2 * inner, hidden), "input_linear.weight")?;
        let down = weights.get((experts, hidden, inner), "output_linear.weight")?;
        let slots = map.slot_to_expert().iter().map(|expert| {
            let expert = expert.context("a GPU is dead")?.index();
            Mlp { gate_up: gate_up.get(expert)?, down: down.get(expert)? }.copy()
        });
        let router = weights.get((experts, hidden), "router.layer.weight")?;
        Ok(Self { layer, top_k, router, slots: slots.collect::<Result<_>>()?, loaded: map.clone() })
    }

    /// Rows of `x` from `real_tokens` on are padding, and do not count as load.
    pub(crate) fn forward(
        &self,
        x: &Tensor,
        real_tokens: usize,
        hooks: &mut Hooks<'_>,
    ) -> Result<Tensor> {
        let (logits, chosen) = x.matmul(&self.router.t()?)?.sort_last_dim(false)?;
        let gates = softmax_last_dim(&logits.narrow(1, 0, self.top_k)?.contiguous()?)?;
        let chosen = chosen.narrow(1, 0, self.top_k)?.flatten_all()?.to_vec1::<u32>()?;
        // Capture takes logical ids, so it comes before the mapping to slots.
        let ids = bytemuck::cast_slice(&chosen[..real_tokens * self.top_k]);
        capturer::hook(hooks.topk.as_deref_mut(), self.layer, ids, self.top_k);

        // A choice is `token * top_k + rank`. Tokens are dealt to the GPUs in turn.
        let mut choices_by_slot = vec![Vec::new(); self.slots.len()];
        let mut counts = vec![0; self.slots.len()];
        for (choice, &expert) in chosen.iter().enumerate() {
            let token = choice / self.top_k;
            let gpu = Gpu((token % self.loaded.topology().gpus()) as u32);
            let slot = match &hooks.experts {
                Some(balancer) => balancer.dispatch()[self.layer].slot(gpu, Expert(expert)),
                None => self.loaded.replicas(Expert(expert))[0],
            };
            choices_by_slot[slot.index()].push(choice);
            counts[slot.index()] += u32::from(token < real_tokens);
        }
        if let Some(balancer) = &mut hooks.experts {
            balancer.record(self.layer, &counts)?;
        }

        let (mut outputs, mut output_row) = (Vec::new(), vec![0u32; chosen.len()]);
        for (mlp, choices) in iter::zip(&self.slots, &choices_by_slot) {
            if !choices.is_empty() {
                let tokens = choices.iter().map(|choice| (choice / self.top_k) as u32);
                let tokens = Tensor::from_iter(tokens, &Device::Cpu)?;
                outputs.push(mlp.forward(&x.index_select(&tokens, 0)?)?);
            }
        }
        for (row, &choice) in (0..).zip(choices_by_slot.iter().flatten()) {
            output_row[choice] = row;
        }
        // Summed in the router's order, so that the placement does not affect the sum's rounding.
        let outputs = Tensor::cat(&outputs, 0)?;
        let outputs = outputs.index_select(&Tensor::new(output_row, &Device::Cpu)?, 0)?;
        let outputs = outputs.reshape(((), self.top_k, x.dim(1)?))?;
        Ok(gates.unsqueeze(1)?.matmul(&outputs)?.squeeze(1)?)
    }

    /// Copies weights between slots, and returns how many slots it wrote.
    pub(crate) fn transfer(&mut self, transfers: &Transfers) -> Result<usize> {
        ensure!(!transfers.sources().contains(&Source::Reload), "a pretend GPU cannot be lost");
        let mut slots = self.slots.clone();
        transfers.apply(&mut slots, |_| unreachable!("nothing is reloaded"))?;
        let mut written = 0;
        for (slot, source) in iter::zip(&mut slots, transfers.sources()) {
            if *source != Source::Keep {
                *slot = slot.copy()?;
                written += 1;
            }
        }
        self.slots = slots;
        Ok(written)
    }
}
