//! Everything that an operator can set. [`Dimensions`](crate::Dimensions) checks it.

use std::num::NonZeroUsize;

use batchloom_invariants::{CheckConfig, watchdog::WatchdogConfig};
use batchloom_prefix_cache::Eviction;

/// The settings of a runtime. Lengths are in tokens.
#[derive(Debug, Clone, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
pub struct Settings {
    /// Tokens in a page. The default is 64.
    pub page_size: u32,
    /// KV tokens on each rank. If the model's shape and memory are known, they decide, and this is
    /// only a cap.
    pub capacity: Option<u32>,
    /// The share of the device that weights and pools may take together. The default is 0.88.
    pub static_memory_fraction: f64,
    /// The most positions in one request, if that is less than the model or the pool allows.
    pub context_len: Option<u32>,
    /// Shortens the output of a request that could not fit alone, instead of refusing it.
    pub clamp_output: bool,
    /// Whether requests share prefixes. On by default.
    pub cache: bool,
    /// Which cached pages go first.
    pub eviction: Eviction,
    /// The most that pins may hold of each pool, in percent. The default is 25.
    pub pin_percent: u8,

    /// The order of admission.
    pub queue: QueueOrder,
    /// The most requests in a batch. The default is 256.
    pub max_running: u32,
    /// The most requests in the queue. There is no limit by default.
    pub max_waiting: Option<u32>,
    /// Under [`QueueOrder::Lpm`], how often a request may be overtaken. The default is 64.
    pub overtake_limit: u32,
    /// Under [`QueueOrder::Priority`], a request preempts those whose priority is lower by more
    /// than this. The default is 10.
    pub preempt_margin: u32,
    /// Prompt tokens in one step. 0 keeps prompts whole. The default is 8,192.
    pub chunk: u32,
    /// With `chunk` at 0, a batch takes no further prompt beyond this. The default is 16,384.
    pub prefill_tokens: u32,
    /// Whether running requests decode in the same batch as a prefill.
    pub mixed: bool,
    /// Whether a step is planned while the last one runs. On by default.
    pub overlap: bool,
    /// Scales the memory that admission keeps back for output. The default is 1.
    pub conservativeness: f64,
    /// Closes a session that has been idle for this many seconds. Off by default.
    pub session_timeout_s: Option<f64>,

    /// The span of the sliding-window layers, if the model has any.
    pub window: Option<u32>,
    /// The window pool's size, as a share of the full pool's. The default is 0.8.
    pub window_ratio: f64,
    /// `false` for a model whose layers all use the window. `capacity` is then the window pool's.
    pub full_layers: bool,
    /// Slots for recurrent states. Unset, the model's shape decides.
    pub state_slots: Option<u32>,
    /// Keeps cached states in a pool of their own, quantised.
    pub int8_checkpoints: bool,
    /// The size of that pool. The default is twice the state slots.
    pub checkpoint_slots: Option<u32>,
    /// Lets the full, window and state pools share their bytes.
    pub unified: bool,
    /// Draft tokens verified in each decode step. Steps then do not overlap.
    pub draft_tokens: u32,
    /// Ranks over which each context is spread. The default is 1.
    pub dcp: u32,
    /// Makes this a decode node: another machine computes each prompt and sends its KV.
    pub remote_prefill: bool,
    /// Rows beyond `max_running` for requests whose KV is on its way. The default is 32.
    pub transfer_rows: u32,

    /// Which top-k choices are recorded.
    pub capture: Option<Capture>,
    /// Host memory for captured rows, in MiB. The default is 16,384.
    pub capture_budget_mib: u32,
    /// The layers whose inputs requests may ask for, ascending.
    pub hidden_layers: Vec<usize>,
    /// Rebalances the experts while serving.
    pub eplb: Option<Rebalancing>,
    /// Overrides of the batch policy, such as `cuda_graph_max_bs` or `disable_cuda_graph`.
    pub graphs: batchloom_batch_policy::Settings,
    /// The invariant checks.
    pub checks: CheckConfig,
    /// The watchdog's timeouts.
    pub watchdog: WatchdogConfig,
    /// What bootstrap hands to the worker.
    pub worker: WorkerOptions,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            page_size: 64,
            capacity: None,
            static_memory_fraction: 0.88,
            context_len: None,
            clamp_output: false,
            cache: true,
            eviction: Eviction::default(),
            pin_percent: 25,
            queue: QueueOrder::default(),
            max_running: 256,
            max_waiting: None,
            overtake_limit: 64,
            preempt_margin: 10,
            chunk: 8192,
            prefill_tokens: 16384,
            mixed: false,
            overlap: true,
            conservativeness: 1.0,
            session_timeout_s: None,
            window: None,
            window_ratio: 0.8,
            full_layers: true,
            state_slots: None,
            int8_checkpoints: false,
            checkpoint_slots: None,
            unified: false,
            draft_tokens: 0,
            dcp: 1,
            remote_prefill: false,
            transfer_rows: 32,
            capture: None,
            capture_budget_mib: 16 << 10,
            hidden_layers: Vec::new(),
            eplb: None,
            graphs: batchloom_batch_policy::Settings::new(),
            checks: CheckConfig::default(),
            watchdog: WatchdogConfig::default(),
            worker: WorkerOptions::default(),
        }
    }
}

/// The order in which waiting requests are admitted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
pub enum QueueOrder {
    /// By arrival.
    #[default]
    Fcfs,
    /// The longest cached prefix first, among the 128 oldest.
    Lpm,
    /// The highest priority first, then by arrival, with preemption.
    Priority,
}

/// Whose top-k choices are recorded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
pub enum Capture {
    /// The routed experts of MoE layers.
    Experts,
    /// The selections of a sparse-attention indexer.
    Indexer,
}

/// When experts are rebalanced. The fields are those of [`batchloom_eplb::Config`].
#[derive(Debug, Clone, Copy, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
pub struct Rebalancing {
    /// Passes between rebalances. The default is 1,000.
    pub interval_passes: NonZeroUsize,
    /// How many of the latest passes a plan is based on. The default is all since the last.
    pub buffer_passes: Option<NonZeroUsize>,
    /// A rebalance is skipped when the utilisation is above this. At 1, the default, none is.
    pub threshold: f64,
    /// Layers changed per pass. The default is 1.
    pub chunk_layers: Option<NonZeroUsize>,
    /// Passes allowed for planning on another thread. With 0, the default, the step plans.
    pub planning_passes: usize,
    /// The most copies of weights that one rebalance may move.
    pub max_moves: Option<usize>,
}

impl Default for Rebalancing {
    fn default() -> Self {
        let batchloom_eplb::Config {
            interval_passes, threshold, planning_passes, max_moves, ..
        } = batchloom_eplb::Config::default();
        let (buffer_passes, chunk_layers) = (None, Some(NonZeroUsize::MIN));
        Self { interval_passes, buffer_passes, threshold, chunk_layers, planning_passes, max_moves }
    }
}

/// Where and what the worker loads.
#[derive(Debug, Clone, Default, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
pub struct WorkerOptions {
    /// The device's ordinal.
    pub device: u32,
    /// This process's rank.
    pub rank: u32,
    /// The port of the collective. Unset, the worker chooses.
    pub collective_port: Option<u16>,
    /// The sub-model to run, in place of the checkpoint's own architecture.
    pub architecture: Option<String>,
    /// Selects this stage's weights in the checkpoint.
    pub weight_prefix: Option<String>,
    /// This process's share of a device that it does not have to itself, above 0 and at most 1.
    pub total_memory_fraction: Option<f64>,
}
