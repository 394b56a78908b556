//! What a worker says about its model and its device.

use batchloom_batch_policy::Alignment;
use batchloom_capturer::Layout;
use batchloom_eplb::Placement;

/// A loaded model. Leave out whatever does not apply.
#[derive(Debug, Clone, Default)]
pub struct Model {
    /// What messages call it.
    pub name: String,
    /// The most positions that it can attend to.
    pub context_len: Option<u32>,
    /// What a token and a state cost. With `memory`, it sizes the pools.
    pub shape: Option<ModelShape>,
    /// The device's memory around the loading of the weights.
    pub memory: Option<DeviceMemory>,
    /// Its layers, for hidden-state capture.
    pub layers: usize,
    /// Values in one hidden state.
    pub hidden_size: usize,
    /// Its MoE routing.
    pub routed_experts: Option<Layout>,
    /// Its sparse-attention indexer.
    pub indexer: Option<Layout>,
    /// Where the experts' weights were loaded, with a row for every layer.
    pub placement: Option<Placement>,
    /// The parallelism that graph buckets must divide by. The runtime sets the tokens per request.
    pub alignment: Alignment,
    /// How many requests its per-request buffers hold.
    pub buffer_requests: Option<u32>,
}

/// What one layer stores for one token.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase", deny_unknown_fields))]
pub enum Attention {
    /// Multi-head or grouped-query attention.
    Gqa {
        /// KV heads on this rank.
        kv_heads: u32,
        /// Elements in a key.
        key_dim: u32,
        /// Elements in a value.
        value_dim: u32,
    },
    /// Multi-head latent attention.
    Mla {
        /// Elements in the compressed KV.
        latent_rank: u32,
        /// Elements in the rotary key.
        rope_dim: u32,
    },
}

/// The sizes that decide how many tokens fit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(deny_unknown_fields))]
pub struct ModelShape {
    /// What each attention layer stores.
    pub attention: Attention,
    /// Bytes in one element of KV.
    pub element_bytes: u32,
    /// Layers that attend to the whole context, a draft model's among them.
    pub full_layers: u32,
    /// Layers that attend to a sliding window.
    #[cfg_attr(feature = "serde", serde(default))]
    pub window_layers: u32,
    /// Anything else that is stored for each token, such as an indexer's keys.
    #[cfg_attr(feature = "serde", serde(default))]
    pub extra_token_bytes: u64,
    /// One whole recurrent state, or 0 without recurrent layers.
    #[cfg_attr(feature = "serde", serde(default))]
    pub state_bytes: u64,
}

impl ModelShape {
    /// `layers` of full attention, and nothing else.
    pub fn new(layers: u32, attention: Attention, element_bytes: u32) -> Self {
        let (window_layers, extra_token_bytes, state_bytes) = (0, 0, 0);
        let full_layers = layers;
        Self {
            attention,
            element_bytes,
            full_layers,
            window_layers,
            extra_token_bytes,
            state_bytes,
        }
    }

    /// A token's bytes in the full pool. Sizes saturate.
    pub fn full_token_bytes(&self) -> u64 {
        self.token_bytes(self.full_layers).saturating_add(self.extra_token_bytes)
    }

    /// A token's bytes in the window pool. Sizes saturate.
    pub fn window_token_bytes(&self) -> u64 {
        self.token_bytes(self.window_layers)
    }

    pub(crate) fn token_bytes(&self, layers: u32) -> u64 {
        let elements = match self.attention {
            Attention::Gqa { kv_heads, key_dim, value_dim } => {
                (u64::from(key_dim) + u64::from(value_dim)).saturating_mul(kv_heads.into())
            }
            Attention::Mla { latent_rank, rope_dim } => {
                u64::from(latent_rank) + u64::from(rope_dim)
            }
        };
        elements.saturating_mul(u64::from(layers) * u64::from(self.element_bytes))
    }
}

/// A device's memory, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DeviceMemory {
    /// All that the device has.
    pub total: u64,
    /// Free before the weights were loaded.
    pub free_before_load: u64,
    /// Free after.
    pub free_after_load: u64,
    /// What this process uses, if the driver tells.
    pub process_usage: Option<u64>,
}

impl DeviceMemory {
    /// Bytes left for the pools. It may be negative.
    pub(crate) fn budget(&self, static_fraction: f64, total_fraction: Option<f64>) -> f64 {
        let loaded = self.free_before_load.saturating_sub(self.free_after_load);
        match total_fraction {
            Some(share) => self.total as f64 * share - self.process_usage.unwrap_or(loaded) as f64,
            None => self.free_before_load as f64 * static_fraction - loaded as f64,
        }
    }
}
