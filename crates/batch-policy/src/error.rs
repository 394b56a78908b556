//! Broken rules, and the error that lists them.

use std::fmt;

use crate::Field;

/// The second half of a rule id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// The field is needed, and is null or absent.
    Missing,
    /// The value is not an integer. `"8"`, `8.0` and `true` are not.
    NotInteger,
    /// A switch is not true, false or null.
    NotBoolean,
    /// The value, or an item of it, is below 1.
    NotPositive,
    /// The value is over one of this crate's limits, such as [`MAX_BUCKET`](crate::MAX_BUCKET).
    TooLarge,
    /// The value is not a list of integers.
    NotSequence,
    /// There are no buckets.
    Empty,
    /// A bucket is not above the one before it.
    NotIncreasing,
    /// The largest bucket is not the graph cap.
    TopMismatch,
    /// The value is below the request limit.
    BelowRunning,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Missing => "missing",
            Self::NotInteger => "not_integer",
            Self::NotBoolean => "not_boolean",
            Self::NotPositive => "not_positive",
            Self::TooLarge => "too_large",
            Self::NotSequence => "not_sequence",
            Self::Empty => "empty",
            Self::NotIncreasing => "not_increasing",
            Self::TopMismatch => "top_mismatch",
            Self::BelowRunning => "below_running",
        })
    }
}

/// One broken rule.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{field}.{reason}: {message}")]
pub struct Failure {
    /// The setting at fault.
    pub field: Field,
    /// What is wrong with it.
    pub reason: Reason,
    /// The same in words, with the numbers that were compared.
    pub message: String,
}

impl Failure {
    /// The rule's id, `field.reason`.
    pub fn rule(&self) -> String {
        format!("{}.{}", self.field, self.reason)
    }
}

impl Field {
    pub(crate) fn fails(self, reason: Reason, message: impl Into<String>) -> Failure {
        Failure { field: self, reason, message: message.into() }
    }
}

/// Every rule that a policy breaks.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PolicyError {
    /// The model that the policy is for, where one was named.
    pub model: Option<String>,
    /// At least one failure, in the order of the rules.
    pub failures: Vec<Failure>,
}

impl From<Failure> for PolicyError {
    fn from(failure: Failure) -> Self {
        Self { model: None, failures: vec![failure] }
    }
}

impl fmt::Display for PolicyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("invalid batch policy")?;
        self.model.iter().try_for_each(|model| write!(f, " for {model}"))?;
        f.write_str(":")?;
        self.failures.iter().try_for_each(|failure| write!(f, "\n  {failure}"))
    }
}

impl std::error::Error for PolicyError {}
