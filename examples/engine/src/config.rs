//! A checkpoint's `config.json`, and whether this engine can run it.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use batchloom_runtime::prefix_cache::Token;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::files::{Files, read_json};

const MODEL_TYPES: [&str; 2] = ["llama", "granitemoe"];

/// The sizes and constants of a Llama-shaped model. The names are those of transformers.
#[derive(Debug, Clone, Deserialize)]
pub(crate) struct Config {
    pub(crate) vocab_size: NonZeroUsize,
    pub(crate) hidden_size: NonZeroUsize,
    pub(crate) intermediate_size: NonZeroUsize,
    pub(crate) num_hidden_layers: NonZeroUsize,
    pub(crate) num_attention_heads: NonZeroUsize,
    num_key_value_heads: Option<NonZeroUsize>,
    head_dim: Option<NonZeroUsize>,
    pub(crate) max_position_embeddings: u32,
    pub(crate) rms_norm_eps: f64,
    rope_theta: Option<f32>,
    /// Where transformers 5 writes `rope_theta`.
    #[serde(default)]
    rope_parameters: Value,
    #[serde(default)]
    pub(crate) tie_word_embeddings: bool,
    /// One token or a list.
    #[serde(default)]
    eos_token_id: Value,

    // The rest is Granite's.
    num_local_experts: Option<NonZeroUsize>,
    num_experts_per_tok: Option<NonZeroUsize>,
    attention_multiplier: Option<f64>,
    pub(crate) embedding_multiplier: Option<f64>,
    pub(crate) residual_multiplier: Option<f64>,
    pub(crate) logits_scaling: Option<f64>,
}

/// Each token goes to `top_k` of the `experts` in every layer.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Routing {
    pub(crate) experts: usize,
    pub(crate) top_k: usize,
}

impl Config {
    pub(crate) fn load(files: &Files) -> Result<Self> {
        let path = files.require("config.json")?;
        let unsupported = || format!("{} is not supported", files.name());
        check_features(&read_json(&path)?).with_context(unsupported)?;
        let config: Self = read_json(&path)?;
        config.check_sizes().with_context(unsupported)?;
        Ok(config)
    }

    fn check_sizes(&self) -> Result<()> {
        let (heads, kv_heads, head_dim) = (self.heads(), self.kv_heads(), self.head_dim());
        ensure!(heads % kv_heads == 0, "its {kv_heads} KV heads do not divide its {heads} heads");
        ensure!(head_dim > 0 && head_dim % 2 == 0, "its head size is {head_dim}, and must be even");
        if let Some(Routing { experts, top_k }) = self.routing() {
            ensure!(top_k <= experts, "it routes each token to {top_k} of {experts} experts");
        }
        Ok(())
    }

    pub(crate) fn heads(&self) -> usize {
        self.num_attention_heads.get()
    }

    pub(crate) fn kv_heads(&self) -> usize {
        self.num_key_value_heads.map_or(self.heads(), NonZeroUsize::get)
    }

    pub(crate) fn head_dim(&self) -> usize {
        self.head_dim.map_or(self.hidden_size.get() / self.heads(), NonZeroUsize::get)
    }

    pub(crate) fn attention_scale(&self) -> f64 {
        self.attention_multiplier.unwrap_or((self.head_dim() as f64).powf(-0.5))
    }

    pub(crate) fn rope_theta(&self) -> f32 {
        let nested = self.rope_parameters["rope_theta"].as_f64().map(|theta| theta as f32);
        nested.or(self.rope_theta).unwrap_or(10_000.0)
    }

    pub(crate) fn routing(&self) -> Option<Routing> {
        let (experts, top_k) = self.num_local_experts.zip(self.num_experts_per_tok)?;
        Some(Routing { experts: experts.get(), top_k: top_k.get() })
    }

    pub(crate) fn end_tokens(&self) -> Vec<Token> {
        let ids = &self.eos_token_id;
        let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
        ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
    }
}

/// Refuses a checkpoint that would load, but give wrong answers.
fn check_features(config: &Value) -> Result<()> {
    let model_type = &config["model_type"];
    ensure!(
        MODEL_TYPES.iter().any(|known| model_type == known),
        "its model_type is {model_type}, and this engine runs {}",
        MODEL_TYPES.join(" and ")
    );
    for (pointer, supported) in [
        ("/hidden_act", json!("silu")),
        ("/attention_bias", json!(false)),
        ("/mlp_bias", json!(false)),
        ("/rope_scaling", Value::Null),
        ("/rope_parameters/rope_type", json!("default")),
        ("/quantization_config", Value::Null),
    ] {
        let value = config.pointer(pointer).unwrap_or(&supported);
        ensure!(*value == supported, "its {} is {value}, and must be {supported}", &pointer[1..]);
    }
    Ok(())
}
