//! A Llama-shaped transformer in float32, with dense layers or Granite's mixture of experts.

use anyhow::{Context, Result, bail};
use batchloom_runtime::{
    Hooks,
    capturer::hidden::{self, Tap},
    eplb::{Placement, Transfers},
    prefix_cache::Token,
};
use candle_core::{Device, Module, Tensor};
use candle_nn::{RmsNorm, VarBuilder, rms_norm, rotary_emb::rope};

use crate::{
    attention::{Attention, KvCache},
    config::Config,
    experts::Experts,
    mlp::Mlp,
};

/// A forward pass's tokens, one sequence after another.
#[derive(Debug)]
pub(crate) struct Input<'a> {
    pub(crate) tokens: &'a [Token],
    pub(crate) positions: &'a [u32],
    /// The tokens before any padding.
    pub(crate) real_tokens: usize,
    /// The tokens whose logits are wanted.
    pub(crate) sampled: &'a [u32],
    pub(crate) attention: &'a Attention,
}

#[derive(Debug)]
enum FeedForward {
    Dense(Mlp),
    Experts(Experts),
}

#[derive(Debug)]
struct Layer {
    attention_norm: RmsNorm,
    /// The rows of the query, key and value projections, in that order.
    qkv: Tensor,
    output: Tensor,
    feed_forward_norm: RmsNorm,
    feed_forward: FeedForward,
}

#[derive(Debug)]
pub(crate) struct Transformer {
    pub(crate) config: Config,
    embedding: Tensor,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Tensor,
    /// Cosines and sines by position, once the context length is known.
    rotary: Option<(Tensor, Tensor)>,
}

impl Transformer {
    /// `placement` says where the experts go, if the model has any.
    pub(crate) fn load(
        config: Config,
        placement: Option<&Placement>,
        weights: &VarBuilder<'_>,
    ) -> Result<Self> {
        let (hidden, inner) = (config.hidden_size.get(), config.intermediate_size.get());
        let (q, kv) = (config.heads() * config.head_dim(), config.kv_heads() * config.head_dim());
        let norm = |weights| rms_norm(hidden, config.rms_norm_eps, weights);
        let layer = |index: usize| {
            let weights = weights.pp("model.layers").pp(index);
            let matrix = |name, rows, columns| weights.pp(name).get((rows, columns), "weight");
            let feed_forward = match config.routing().zip(placement) {
                Some((routing, placement)) => {
                    let (map, weights) =
                        (&placement.layers()[index], weights.pp("block_sparse_moe"));
                    FeedForward::Experts(Experts::load(&config, routing, index, map, &weights)?)
                }
                None => {
                    let gate = matrix("mlp.gate_proj", inner, hidden)?;
                    let gate_up = Tensor::cat(&[gate, matrix("mlp.up_proj", inner, hidden)?], 0)?;
                    FeedForward::Dense(Mlp {
                        gate_up,
                        down: matrix("mlp.down_proj", hidden, inner)?,
                    })
                }
            };
            let qkv = [
                matrix("self_attn.q_proj", q, hidden)?,
                matrix("self_attn.k_proj", kv, hidden)?,
                matrix("self_attn.v_proj", kv, hidden)?,
            ];
            Ok(Layer {
                attention_norm: norm(weights.pp("input_layernorm"))?,
                qkv: Tensor::cat(&qkv, 0)?,
                output: matrix("self_attn.o_proj", hidden, q)?,
                feed_forward_norm: norm(weights.pp("post_attention_layernorm"))?,
                feed_forward,
            })
        };
        let table = |name| weights.get((config.vocab_size.get(), hidden), name);
        let embedding = table("model.embed_tokens.weight")?;
        Ok(Self {
            layers: (0..config.num_hidden_layers.get()).map(layer).collect::<Result<_>>()?,
            norm: norm(weights.pp("model.norm"))?,
            head: if config.tie_word_embeddings {
                embedding.clone()
            } else {
                table("lm_head.weight")?
            },
            embedding,
            rotary: None,
            config,
        })
    }

    /// Builds the rotary tables. A model's own context can be far longer than the pool's.
    pub(crate) fn set_context_len(&mut self, positions: u32) -> Result<()> {
        let (head_dim, theta) = (self.config.head_dim(), self.config.rope_theta());
        let rates =
            (0..head_dim).step_by(2).map(|i| theta.powf(i as f32 / head_dim as f32).recip());
        let rates = Tensor::from_iter(rates, &Device::Cpu)?.unsqueeze(0)?;
        let positions = Tensor::from_iter((0..positions).map(|it| it as f32), &Device::Cpu)?;
        let angles = positions.unsqueeze(1)?.broadcast_mul(&rates)?;
        self.rotary = Some((angles.cos()?, angles.sin()?));
        Ok(())
    }

    /// Writes the tokens' KV into `caches`, and returns a row of logits for each sampled token.
    pub(crate) fn forward(
        &self,
        input: &Input<'_>,
        caches: &[KvCache],
        hooks: &mut Hooks<'_>,
    ) -> Result<Vec<Vec<f32>>> {
        let config = &self.config;
        let rows =
            |table: &Tensor, ids: &[u32]| table.index_select(&Tensor::new(ids, &Device::Cpu)?, 0);
        let (cos, sin) = self.rotary.as_ref().context("the context length has not been set")?;
        let (cos, sin) = (rows(cos, input.positions)?, rows(sin, input.positions)?);
        let rotate = |x: Tensor| rope(&x.unsqueeze(0)?, &cos, &sin)?.squeeze(0);
        let (heads, kv_heads) = (config.heads(), config.kv_heads());

        let mut x = scale(rows(&self.embedding, input.tokens)?, config.embedding_multiplier)?;
        for (index, (layer, cache)) in self.layers.iter().zip(caches).enumerate() {
            tap(hooks, Tap::Input(index), &x)?;
            let qkv = layer.attention_norm.forward(&x)?.matmul(&layer.qkv.t()?)?;
            let qkv = qkv.reshape((input.tokens.len(), (), config.head_dim()))?.transpose(0, 1)?;
            let part = |first, count| qkv.narrow(0, first, count)?.contiguous();
            let q = (rotate(part(0, heads)?)? * config.attention_scale())?;
            let (k, v) = (rotate(part(heads, kv_heads)?)?, part(heads + kv_heads, kv_heads)?);
            let attended = input.attention.run(cache, &q, &k, &v)?.transpose(0, 1)?;
            let branch = attended.flatten_from(1)?.matmul(&layer.output.t()?)?;
            x = (x + scale(branch, config.residual_multiplier)?)?;

            let normed = layer.feed_forward_norm.forward(&x)?;
            let branch = match &layer.feed_forward {
                FeedForward::Dense(mlp) => mlp.forward(&normed)?,
                FeedForward::Experts(experts) => {
                    experts.forward(&normed, input.real_tokens, hooks)?
                }
            };
            x = (x + scale(branch, config.residual_multiplier)?)?;
        }
        let x = self.norm.forward(&x)?;
        tap(hooks, Tap::Final, &x)?;
        if input.sampled.is_empty() {
            return Ok(Vec::new());
        }
        let logits = rows(&x, input.sampled)?.matmul(&self.head.t()?)?;
        Ok(scale(logits, config.logits_scaling.map(f64::recip))?.to_vec2()?)
    }

    /// Returns how many slots were written.
    pub(crate) fn move_experts(&mut self, layer: usize, transfers: &Transfers) -> Result<usize> {
        match &mut self.layers[layer].feed_forward {
            FeedForward::Experts(experts) => experts.transfer(transfers),
            FeedForward::Dense(_) => bail!("layer {layer} has no experts"),
        }
    }
}

fn scale(x: Tensor, factor: Option<f64>) -> Result<Tensor> {
    Ok(match factor {
        Some(factor) => (x * factor)?,
        None => x,
    })
}

fn tap(hooks: &mut Hooks<'_>, tap: Tap, x: &Tensor) -> Result<()> {
    if let Some(capturer) = hooks.hidden.as_deref_mut().filter(|it| it.wants(tap)) {
        hidden::hook(Some(capturer), tap, x.flatten_all()?.to_vec1::<f32>()?);
    }
    Ok(())
}
