//! What goes into a runtime, and what comes out.

use std::{fmt, time::Duration};

use batchloom_capturer::{OpenError, ReadError, Rows, hidden::States};
use batchloom_pool_alloc::{PoolId, TokenCount};
use batchloom_prefix_cache::{MediaSpan, Namespace, PinError, Token};

macro_rules! id {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        pub struct $name(pub u64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

id! {
    /// The engine's name for a request. It may be used again once the request has ended.
    RequestId;
    /// The engine's name for a streaming session.
    SessionId;
    /// The engine's name for a [`Pin`].
    PinId;
}

/// Keeps the beginning of a prompt cached for a while, once it has been computed.
///
/// Pins together stay within [`Settings::pin_percent`](crate::Settings::pin_percent). One ends early
/// only if a request could not otherwise run, even alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pin {
    /// A later pin with the same id replaces this one.
    pub id: PinId,
    /// How much of the prompt. Only whole pages are pinned.
    pub tokens: TokenCount,
    /// For how long.
    pub lasts: Duration,
}

/// A prompt whose tokens are written out only when it nears the head of the queue.
pub trait LazyPrompt: fmt::Debug + Send {
    /// How many tokens [`write`](Self::write) appends.
    fn token_count(&self) -> TokenCount;

    /// Appends the tokens.
    fn write(&self, into: &mut Vec<Token>);
}

/// A request's input.
#[derive(Debug)]
pub enum Prompt {
    /// The tokens.
    Tokens(Vec<Token>),
    /// Tokens that take no memory while the request waits.
    Lazy(Box<dyn LazyPrompt>),
}

impl From<Vec<Token>> for Prompt {
    fn from(tokens: Vec<Token>) -> Self {
        Self::Tokens(tokens)
    }
}

/// Something to generate. Start from [`Request::new`], and set what else applies.
#[derive(Debug)]
pub struct Request {
    /// Unique among the requests that have not ended.
    pub id: RequestId,
    /// In a session, the turn's new tokens.
    pub prompt: Prompt,
    /// The most tokens to generate. With 0, the prompt is only computed and cached.
    pub max_new_tokens: u32,
    /// Tokens that end the output, and are the last of it.
    pub stop_tokens: Vec<Token>,
    /// Higher is admitted first under the priority order, and is retracted last. `None` is lowest.
    pub priority: Option<i32>,
    /// Whom its pages may be shared with.
    pub namespace: Namespace,
    /// Media among the tokens of `prompt`.
    pub media: Vec<MediaSpan>,
    /// Whether the pages that it computes are cached for others. It hits the cache either way.
    pub insert: bool,
    /// Keeps a prefix from eviction.
    pub pin: Option<Pin>,
    /// The open session that this is the next turn of.
    pub session: Option<SessionId>,
    /// Reports each token as it comes, through [`Runtime::take_tokens`](crate::Runtime::take_tokens).
    pub stream: bool,
    /// Returns the captured top-k rows from this position on.
    pub rows_from: Option<TokenCount>,
    /// Returns hidden states from this position on. No prefix hit goes beyond it.
    pub hidden_from: Option<TokenCount>,
}

impl Request {
    /// A request for `max_new_tokens` tokens, in the default namespace.
    pub fn new(id: RequestId, prompt: impl Into<Prompt>, max_new_tokens: u32) -> Self {
        Self {
            id,
            prompt: prompt.into(),
            max_new_tokens,
            stop_tokens: Vec::new(),
            priority: None,
            namespace: Namespace::default(),
            media: Vec::new(),
            insert: true,
            pin: None,
            session: None,
            stream: false,
            rows_from: None,
            hidden_from: None,
        }
    }
}

/// Why a request was not taken. Nothing has changed, and no [`Completion`] follows.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant")]
pub enum Refusal {
    #[error("request {0} has not ended yet")]
    DuplicateId(RequestId),
    #[error("the prompt is empty")]
    EmptyPrompt,
    #[error("the request needs {needed} {pool}, but the capacity is {capacity}")]
    TooLarge { pool: PoolId, needed: u32, capacity: u32 },
    #[error("the request needs {needed} slabs, but the unified pool has {capacity}")]
    TooManySlabs { needed: u64, capacity: u32 },
    #[error("prompt and output take {positions} positions, but the context has {context_len}")]
    BeyondContext { positions: u64, context_len: TokenCount },
    #[error("{0} requests are waiting already")]
    QueueFull(u32),
    #[error("session {0} is not open")]
    NoSession(SessionId),
    #[error("session {0} is open already")]
    SessionOpen(SessionId),
    #[error("session {0} is in the middle of a turn")]
    SessionBusy(SessionId),
    #[error("the request asks for {0}, but their capture is off")]
    CaptureOff(&'static str),
    #[error("hidden states are wanted from position {0}, beyond the prompt")]
    HiddenBeyondPrompt(TokenCount),
    #[error(transparent)]
    Rows(#[from] OpenError),
}

/// How a request ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// It generated as many tokens as it may.
    Length,
    /// It generated a stop token.
    Stop,
    /// The engine aborted it.
    Aborted,
    /// A request of higher priority took its place in a full queue.
    Displaced,
    /// Its KV did not arrive.
    TransferFailed,
    /// It could not run even alone, because memory has leaked or the system refused some.
    OutOfMemory,
}

impl Finish {
    /// Whether the output is whole.
    pub fn is_complete(self) -> bool {
        matches!(self, Self::Length | Self::Stop)
    }
}

impl fmt::Display for Finish {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Length => "length",
            Self::Stop => "stop token",
            Self::Aborted => "aborted",
            Self::Displaced => "displaced from a full queue",
            Self::TransferFailed => "transfer failed",
            Self::OutOfMemory => "out of memory",
        })
    }
}

/// A request's hidden states, as `[positions, hidden size]` at each tap.
pub type HiddenStates = States<f32>;

/// The one terminal result of a request that was taken.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// Whose result this is.
    pub id: RequestId,
    /// How it ended.
    pub finish: Finish,
    /// The tokens that it generated.
    pub output: Vec<Token>,
    /// The length of its prompt, with any session history.
    pub prompt_tokens: TokenCount,
    /// Prompt tokens that needed no computing when it was first admitted.
    pub hit_tokens: TokenCount,
    /// How often it was retracted or preempted.
    pub retractions: u32,
    /// When it was submitted.
    pub arrived: Duration,
    /// When its first token came.
    pub first_token: Option<Duration>,
    /// When it ended.
    pub ended: Duration,
    /// If a pin was asked for and the prompt was computed: how many tokens it holds.
    pub pinned: Option<Result<TokenCount, PinError>>,
    /// If asked for, and the output is whole: a row for each position up to the last but one.
    pub rows: Option<Result<Rows, ReadError>>,
    /// If asked for: the hidden states of the same positions.
    pub hidden: HiddenStates,
}
