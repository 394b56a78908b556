//! Hidden states of chosen layers, sliced per request.
//!
//! They are not stored by slot: a request gets rows only for the tokens that a step computes, so
//! a prefix hit yields none.

use std::fmt;

use thiserror::Error;

use crate::{CreateError, layout::ascending_layers};

/// A place in the model where hidden states are taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tap {
    /// The input of this layer. That of layer 0 is the embedding, and is labelled `embed`.
    Input(usize),
    /// The model's last hidden state.
    Final,
}

impl fmt::Display for Tap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Input(0) => f.write_str("embed"),
            Self::Input(layer) => write!(f, "{layer}"),
            Self::Final => f.write_str("final"),
        }
    }
}

/// One request's share of a step, in batch order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    /// The tokens that the step computed for it, without any prefix hit.
    pub tokens: usize,
    /// How many of those it gets, from the first: 0 if it did not ask, and fewer than `tokens`
    /// if drafts were rejected.
    pub wanted_tokens: usize,
}

/// One request's `[tokens, hidden size]` states at each tap, in the model's order.
pub type States<T> = Vec<(Tap, Vec<T>)>;

/// A step's hidden states cannot be sliced.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
#[allow(missing_docs, reason = "each message describes its variant")]
pub enum HiddenError {
    #[error("hidden state `{0}` was not captured in this step")]
    NotCaptured(Tap),
    #[error("hidden state `{tap}` has {values} values, not {tokens} or more rows of {hidden_size}")]
    BadLength { tap: Tap, values: usize, tokens: usize, hidden_size: usize },
    #[error("request {0} of the batch wants more tokens than it computed")]
    BadSpan(usize),
}

#[derive(Debug)]
struct Staged<T> {
    tap: Tap,
    values: Vec<T>,
    captured: bool,
}

/// Holds one forward pass's hidden states. `T` is the model's number type, or its bits.
#[derive(Debug)]
pub struct HiddenCapturer<T> {
    hidden_size: usize,
    staged: Vec<Staged<T>>,
}

/// The model-side call: records `[tokens, hidden size]` states if `tap` was chosen, and returns them.
#[inline]
pub fn hook<T: Copy, S: AsRef<[T]>>(
    capturer: Option<&mut HiddenCapturer<T>>,
    tap: Tap,
    states: S,
) -> S {
    if let Some(staged) = capturer.and_then(|all| all.staged.iter_mut().find(|one| one.tap == tap))
    {
        states.as_ref().clone_into(&mut staged.values);
        staged.captured = true;
    }
    states
}

impl<T: Copy> HiddenCapturer<T> {
    /// Captures the inputs of `layers`, which ascend. `None` if there are none.
    pub fn new(
        layers: &[usize],
        model_layers: usize,
        hidden_size: usize,
    ) -> Result<Option<Self>, CreateError> {
        if layers.is_empty() {
            return Ok(None);
        }
        if hidden_size == 0 {
            return Err(CreateError::Zero("the hidden size"));
        }
        let taps = ascending_layers(layers.iter().copied(), model_layers)?.into_iter();
        let taps = taps.map(Tap::Input).chain([Tap::Final]);
        let staged = taps.map(|tap| Staged { tap, values: Vec::new(), captured: false }).collect();
        Ok(Some(Self { hidden_size, staged }))
    }

    /// Whether `tap` was chosen. A model asks before it copies states off its device for [`hook`].
    pub fn wants(&self, tap: Tap) -> bool {
        self.staged.iter().any(|staged| staged.tap == tap)
    }

    /// Drops what was captured. Call it after a forward pass that is not sliced.
    pub fn clear(&mut self) {
        self.staged.iter_mut().for_each(|staged| staged.captured = false);
    }

    /// Consumes the pass: one entry per span, empty where nothing is wanted. [`Tap::Final`] is
    /// included if the model passed it. Rows after the last span are padding.
    pub fn slice(&mut self, spans: &[Span]) -> Result<Vec<States<T>>, HiddenError> {
        if let Some(at) = spans.iter().position(|span| span.wanted_tokens > span.tokens) {
            return Err(HiddenError::BadSpan(at));
        }
        let hidden_size = self.hidden_size;
        let tokens = spans.iter().fold(0, |sum: usize, span| sum.saturating_add(span.tokens));
        for staged in &self.staged {
            let (tap, values) = (staged.tap, staged.values.len());
            let fits = values.is_multiple_of(hidden_size) && values / hidden_size >= tokens;
            if staged.captured && !fits {
                return Err(HiddenError::BadLength { tap, values, tokens, hidden_size });
            }
            if !staged.captured && tap != Tap::Final {
                return Err(HiddenError::NotCaptured(tap));
            }
        }
        let mut next = 0;
        let slices = spans.iter().map(|span| {
            let wanted = next..next + span.wanted_tokens * hidden_size;
            next += span.tokens * hidden_size;
            let taps = self.staged.iter().filter(|staged| staged.captured && !wanted.is_empty());
            taps.map(|staged| (staged.tap, staged.values[wanted.clone()].to_vec())).collect()
        });
        let slices = slices.collect();
        self.clear();
        Ok(slices)
    }
}
