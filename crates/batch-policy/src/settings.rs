//! Settings as an operator writes them: any keys, any types, nothing checked yet.

use std::{collections::BTreeMap, fmt};

use crate::{Failure, Reason};

/// A setting that the rules speak of. It converts into its key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Field {
    /// `max_running_requests`: the request limit.
    MaxRunningRequests,
    /// `disable_cuda_graph`: turns graphs off.
    DisableCudaGraph,
    /// `cuda_graph_max_bs`: the graph cap.
    CudaGraphMaxBs,
    /// `cuda_graph_bs`: the buckets.
    CudaGraphBs,
    /// `enable_torch_compile`: turns compilation on.
    EnableTorchCompile,
    /// `torch_compile_max_bs`: the compile cap.
    TorchCompileMaxBs,
    /// `model_buffer_bs`: how many requests the model's buffers hold.
    ModelBufferBs,
    /// `max_bs`: the cap given to one of [`Ladder`](crate::Ladder)'s constructors.
    MaxBs,
    /// `graphs`: the number of buckets to fit.
    Graphs,
}

impl Field {
    /// The key in [`Settings`], and the first half of a rule id.
    pub fn key(self) -> &'static str {
        match self {
            Self::MaxRunningRequests => "max_running_requests",
            Self::DisableCudaGraph => "disable_cuda_graph",
            Self::CudaGraphMaxBs => "cuda_graph_max_bs",
            Self::CudaGraphBs => "cuda_graph_bs",
            Self::EnableTorchCompile => "enable_torch_compile",
            Self::TorchCompileMaxBs => "torch_compile_max_bs",
            Self::ModelBufferBs => "model_buffer_bs",
            Self::MaxBs => "max_bs",
            Self::Graphs => "graphs",
        }
    }

    pub(crate) fn integer(self, value: &Value) -> Result<i128, Failure> {
        match value {
            Value::Integer(integer) => Ok(*integer),
            other => {
                Err(self.fails(Reason::NotInteger, format!("must be an integer, but is {other}")))
            }
        }
    }

    pub(crate) fn positive(self, value: i128) -> Result<i128, Failure> {
        if value < 1 {
            return Err(
                self.fails(Reason::NotPositive, format!("must be at least 1, but is {value}"))
            );
        }
        Ok(value)
    }

    pub(crate) fn up_to(self, value: i128, limit: u32) -> Result<u32, Failure> {
        let fitting = u32::try_from(self.positive(value)?).ok().filter(|&value| value <= limit);
        fitting.ok_or_else(|| {
            self.fails(Reason::TooLarge, format!("{value} is over the limit of {limit}"))
        })
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.key())
    }
}

impl AsRef<str> for Field {
    fn as_ref(&self) -> &str {
        self.key()
    }
}

/// The value of a setting: whatever JSON or TOML can hold.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Value {
    /// Null, which as an override differs from leaving the key out.
    #[default]
    Null,
    /// A switch.
    Bool(bool),
    /// A number written without a fraction or exponent.
    Integer(i128),
    /// Any other number.
    Float(f64),
    /// Text.
    Text(String),
    /// A list.
    List(Vec<Value>),
    /// Nested settings.
    Map(Settings),
}

macro_rules! value_from {
    ($($variant:ident: $($source:ty),+;)+) => {$($(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )+)+};
}

value_from! {
    Bool: bool;
    Integer: i32, i64, i128, u32, u64;
    Float: f64;
    Text: &str, String;
    Map: Settings;
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(items: Vec<T>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let comma = |at| if at == 0 { "" } else { ", " };
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(value) => write!(f, "{value}"),
            Self::Integer(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Text(value) => write!(f, "{value:?}"),
            Self::List(items) => {
                f.write_str("[")?;
                items
                    .iter()
                    .enumerate()
                    .try_for_each(|(at, item)| write!(f, "{}{item}", comma(at)))?;
                f.write_str("]")
            }
            Self::Map(settings) => {
                f.write_str("{")?;
                for (at, (key, value)) in settings.iter().enumerate() {
                    write!(f, "{}{key:?}: {value}", comma(at))?;
                }
                f.write_str("}")
            }
        }
    }
}

/// Settings by key. Keys that are no [`Field`] are carried along untouched.
#[derive(Debug, Clone, Default, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[cfg_attr(feature = "serde", serde(transparent))]
pub struct Settings(pub(crate) BTreeMap<String, Value>);

impl Settings {
    /// No settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets `key`, which is a [`Field`] or any text.
    #[must_use]
    pub fn with(mut self, key: impl AsRef<str>, value: impl Into<Value>) -> Self {
        self.0.insert(key.as_ref().to_owned(), value.into());
        self
    }

    /// The value of `key`. `None` means absent, not null.
    pub fn get(&self, key: impl AsRef<str>) -> Option<&Value> {
        self.0.get(key.as_ref())
    }

    /// Every key and value, in the order of the keys.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }
}
