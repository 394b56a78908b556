//! Tiny random checkpoints, and a forward pass over one whole sequence, without pages or slots.

use std::{collections::HashMap, fs, iter};

use anyhow::Result;
use candle_core::{DType, Device, Tensor, safetensors};
use candle_nn::{
    ops::{rms_norm_slow, softmax},
    rotary_emb::rope_slow,
};
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::references::{Case, References};

pub(crate) const VOCABULARY: usize = 50;
pub(crate) const CONTEXT: usize = 256;
pub(crate) const HIDDEN: usize = 32;
pub(crate) const LAYERS: usize = 3;
pub(crate) const TOP_K: usize = 2;
const EXPERTS: usize = 8;
const INNER: usize = 24;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const HEAD: usize = HIDDEN / HEADS;
const THETA: f32 = 500.0;
const CPU: &Device = &Device::Cpu;

/// A checkpoint in a folder. Token `n` is the word `wn`.
pub(crate) struct Tiny {
    folder: TempDir,
    weights: HashMap<String, Tensor>,
    config: Value,
}

/// What the unpaged pass gives for each position.
#[derive(Default)]
struct Pass {
    logits: Vec<Vec<f32>>,
    /// Each layer's input, then the final state.
    states: Vec<Tensor>,
    router_logits: Vec<Tensor>,
}

impl Tiny {
    pub(crate) fn dense() -> Result<Self> {
        let matrices = [("gate", INNER, HIDDEN), ("up", INNER, HIDDEN), ("down", HIDDEN, INNER)];
        let matrices = matrices.map(|(name, a, b)| (format!("mlp.{name}_proj"), vec![a, b]));
        Self::new(&matrices, json!({"model_type": "llama", "rope_theta": THETA}))
    }

    pub(crate) fn moe() -> Result<Self> {
        let matrices = [
            ("router.layer", vec![EXPERTS, HIDDEN]),
            ("input_linear", vec![EXPERTS, 2 * INNER, HIDDEN]),
            ("output_linear", vec![EXPERTS, HIDDEN, INNER]),
        ];
        let config = json!({
            "model_type": "granitemoe", "num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K,
            "embedding_multiplier": 2.0, "attention_multiplier": 0.5, "residual_multiplier": 0.7,
            "logits_scaling": 0.5, "rope_parameters": {"rope_theta": THETA, "rope_type": "default"},
        });
        Self::new(
            &matrices.map(|(name, shape)| (format!("block_sparse_moe.{name}"), shape)),
            config,
        )
    }

    fn new(feed_forward: &[(String, Vec<usize>)], config: Value) -> Result<Self> {
        let mut shapes = vec![("model.norm".to_owned(), vec![HIDDEN])];
        shapes.extend(
            ["model.embed_tokens", "lm_head"].map(|it| (it.into(), vec![VOCABULARY, HIDDEN])),
        );
        for layer in 0..LAYERS {
            let heads = [("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS), ("o", HEADS)];
            let attention = heads
                .map(|(it, heads)| (format!("self_attn.{it}_proj"), vec![heads * HEAD, HIDDEN]));
            let norms =
                ["input", "post_attention"].map(|it| (format!("{it}_layernorm"), vec![HIDDEN]));
            let all = attention.iter().chain(&norms).chain(feed_forward);
            shapes.extend(
                all.map(|(name, shape)| (format!("model.layers.{layer}.{name}"), shape.clone())),
            );
        }
        let (mut rng, mut weights) = (StdRng::seed_from_u64(1), HashMap::new());
        for (name, shape) in shapes {
            let range = if shape.len() == 1 { 0.5..1.5 } else { -0.4..0.4f32 };
            let values = iter::repeat_with(|| rng.random_range(range.clone()));
            let values = values.take(shape.iter().product()).collect();
            weights.insert(format!("{name}.weight"), Tensor::from_vec(values, shape, CPU)?);
        }

        let mut tiny = Self { folder: TempDir::new()?, weights, config };
        safetensors::save(&tiny.weights, tiny.file("model.safetensors"))?;
        tiny.configure(json!({
            "vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": INNER,
            "num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "rms_norm_eps": 1e-5,
            "num_key_value_heads": KV_HEADS, "max_position_embeddings": CONTEXT,
        }))?;
        let vocab: Map<_, _> = (0..VOCABULARY).map(|id| (format!("w{id}"), id.into())).collect();
        let tokenizer = json!({
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "w0"},
        });
        fs::write(tiny.file("tokenizer.json"), tokenizer.to_string())?;
        let template = "{% for it in messages %}w1 {{ it.content }} {% endfor %}w2";
        fs::write(tiny.file("chat_template.jinja"), template)?;
        Ok(tiny)
    }

    /// Sets keys of `config.json`.
    pub(crate) fn configure(&mut self, changes: Value) -> Result<()> {
        for (key, value) in changes.as_object().into_iter().flatten() {
            self.config[key] = value.clone();
        }
        Ok(fs::write(self.file("config.json"), self.config.to_string())?)
    }

    pub(crate) fn name(&self) -> String {
        self.folder.path().display().to_string()
    }

    pub(crate) fn file(&self, name: &str) -> std::path::PathBuf {
        self.folder.path().join(name)
    }

    fn forward(&self, tokens: &[u32]) -> Result<Pass> {
        let len = tokens.len();
        let factor = |key: &str, default| self.config[key].as_f64().unwrap_or(default);
        let angle = |i: usize| {
            (i / (HEAD / 2)) as f32 / THETA.powf((i % (HEAD / 2) * 2) as f32 / HEAD as f32)
        };
        let angles = Tensor::from_iter((0..len * HEAD / 2).map(angle), CPU)?.reshape((len, ()))?;
        let causal = Tensor::tril2(len, DType::F32, CPU)?.log()?;
        let mut pass = Pass::default();
        let x = self.weights["model.embed_tokens.weight"]
            .index_select(&Tensor::new(tokens, CPU)?, 0)?;
        let mut x = (x * factor("embedding_multiplier", 1.0))?;
        for layer in 0..LAYERS {
            pass.states.push(x.clone());
            let weight = |name: &str| &self.weights[&format!("model.layers.{layer}.{name}.weight")];
            let apply = |name: &str, x: &Tensor| x.broadcast_matmul(&weight(name).t()?);
            let normed = rms_norm_slow(&x, weight("input_layernorm"), 1e-5)?;
            let heads = |name: &str| {
                let heads = apply(name, &normed)?.reshape((len, (), HEAD))?;
                let heads = heads.repeat((1, 1, HEADS / heads.dim(1)?))?;
                heads.reshape((1, len, HEADS, HEAD))?.transpose(1, 2)?.contiguous()
            };
            let rotated = |name| rope_slow(&heads(name)?, &angles.cos()?, &angles.sin()?);
            let scores = rotated("self_attn.q_proj")?.matmul(&rotated("self_attn.k_proj")?.t()?)?;
            let scores = (scores * factor("attention_multiplier", (HEAD as f64).powf(-0.5)))?;
            let attended =
                softmax(&scores.broadcast_add(&causal)?, 3)?.matmul(&heads("self_attn.v_proj")?)?;
            let attended = attended.transpose(1, 2)?.reshape((len, HIDDEN))?;
            x = (x + apply("self_attn.o_proj", &attended)? * factor("residual_multiplier", 1.0))?;

            let normed = rms_norm_slow(&x, weight("post_attention_layernorm"), 1e-5)?;
            let branch = if self.config["model_type"] == "llama" {
                let inner =
                    apply("mlp.gate_proj", &normed)?.silu()? * apply("mlp.up_proj", &normed)?;
                apply("mlp.down_proj", &inner?)?
            } else {
                // Every expert runs on every token, and those not chosen get a gate of 0.
                let logits = apply("block_sparse_moe.router.layer", &normed)?;
                let least = logits.sort_last_dim(false)?.0.narrow(1, TOP_K - 1, 1)?;
                let chosen = logits.broadcast_ge(&least)?.to_dtype(DType::F32)?.log()?;
                let gates = softmax(&(&logits + chosen)?, 1)?.t()?.unsqueeze(2)?;
                pass.router_logits.push(logits);
                let halves = apply("block_sparse_moe.input_linear", &normed)?.chunk(2, 2)?;
                let inner = (halves[0].silu()? * &halves[1])?;
                apply("block_sparse_moe.output_linear", &inner)?.broadcast_mul(&gates)?.sum(0)?
            };
            x = (x + branch * factor("residual_multiplier", 1.0))?;
        }
        let x = rms_norm_slow(&x, &self.weights["model.norm.weight"], 1e-5)?;
        let logits = x.matmul(&self.weights["lm_head.weight"].t()?)?;
        pass.logits = (logits / factor("logits_scaling", 1.0))?.to_vec2()?;
        pass.states.push(x);
        Ok(pass)
    }

    /// The greedy continuation of `prompt`, recomputed from the start for each token.
    pub(crate) fn case(&self, id: &str, prompt: &[u32], outputs: usize) -> Result<Case> {
        let (mut tokens, mut top_logit) = (prompt.to_vec(), Vec::new());
        for _ in 0..outputs {
            let logits = &self.forward(&tokens)?.logits[tokens.len() - 1];
            let best = (0..).zip(logits).max_by(|a, b| a.1.total_cmp(b.1));
            tokens.extend(best.map(|(token, _)| token));
            top_logit.extend(best.map(|(_, logit)| logit));
        }
        let output_ids = tokens.split_off(prompt.len());
        Ok(Case { id: id.into(), prompt_ids: tokens, output_ids, top_logit })
    }

    /// Seeded cases: a prompt longer than a tile, its prefixes, branches off it, and a second turn.
    pub(crate) fn references(&self, seed: u64) -> Result<References> {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut cases: Vec<Case> = Vec::new();
        for (index, shared) in [0, 150, 150, 140, 64, 37, 0, 0, 0].into_iter().enumerate() {
            let mut prompt = cases.first().map_or(Vec::new(), |it| it.prompt_ids[..shared].into());
            let own = match index {
                0 => 160,
                4 => 0,
                6 => 1,
                _ => rng.random_range(1..20),
            };
            if index == 8 {
                prompt = [&cases[5].prompt_ids[..], &cases[5].output_ids].concat();
            }
            prompt.extend(iter::repeat_with(|| rng.random_range(0..VOCABULARY as u32)).take(own));
            cases.push(self.case(&format!("case{index}"), &prompt, 24)?);
        }

        let mut tensors = HashMap::new();
        for (index, case) in cases.iter().enumerate() {
            let pass = self.forward(&[&case.prompt_ids, &case.output_ids[..23]].concat())?;
            let mut add =
                |what: &str, tensor| tensors.insert(format!("{}.{what}", case.id), tensor);
            for (tap, layer) in
                [("0", 0), ("2", 2), ("final", LAYERS)].into_iter().filter(|_| index == 5)
            {
                add(tap, pass.states[layer].narrow(0, 20, case.prompt_ids.len() - 20)?);
            }
            if !pass.router_logits.is_empty() {
                let (logits, ids) =
                    Tensor::stack(&pass.router_logits, 1)?.contiguous()?.sort_last_dim(false)?;
                let ids = ids.to_dtype(DType::U8)?;
                add("experts", ids.narrow(2, 0, TOP_K)?);
                add("next_expert", ids.get_on_dim(2, TOP_K)?);
                add(
                    "router_margin",
                    (logits.get_on_dim(2, TOP_K - 1)? - logits.get_on_dim(2, TOP_K)?)?,
                );
            }
        }
        Ok(References { model: self.name(), revision: None, cases, tensors })
    }
}
