//! The fields of one request, in the spellings that exporters give numbers and names.

use std::{fmt, ops::Deref};

use serde::{
    Deserialize, Deserializer,
    de::{Error, SeqAccess, Unexpected, Visitor},
};

/// The longest prompt that a trace may hold.
pub(crate) const MAX_PROMPT_TOKENS: u32 = 64 << 20;

type Length = Whole<0, { MAX_PROMPT_TOKENS as i128 }>;
type Count = Whole<0, { u32::MAX as i128 }>;
type TokenId = Whole<0, { i32::MAX as i128 }>;
type HashId = Whole<{ i64::MIN as i128 }, { u64::MAX as i128 }>;
type Priority = Whole<{ i32::MIN as i128 }, { i32::MAX as i128 }>;

/// Unknown fields are ignored, and `null` is the same as leaving a field out.
#[derive(Debug, Deserialize)]
pub(super) struct Fields {
    pub timestamp: Option<Millis>,
    pub input_length: Option<Length>,
    pub hash_ids: Option<Ids<HashId>>,
    pub input_ids: Option<Ids<TokenId>>,
    pub output_length: Option<Count>,
    pub priority: Option<Priority>,
    pub salt: Option<Name>,
    pub adapter: Option<Name>,
    pub session: Option<Name>,
}

/// From here up, a float no longer says which integer was meant.
const EXACT_FLOATS: f64 = (1u64 << 53) as f64;

fn exact(value: f64) -> Option<i128> {
    (value.fract() == 0.0 && value.abs() < EXACT_FLOATS).then_some(value as i128)
}

/// An integer in `MIN..=MAX`, written as `12`, `12.0` or `"12"`.
#[derive(Debug, Clone, Copy)]
pub(super) struct Whole<const MIN: i128, const MAX: i128>(pub i128);

impl<const MIN: i128, const MAX: i128> Whole<MIN, MAX> {
    #[inline]
    fn checked<E: Error>(self, value: Option<i128>, found: Unexpected<'_>) -> Result<Self, E> {
        let in_range = value.filter(|value| (MIN..=MAX).contains(value));
        in_range.map(Self).ok_or_else(|| E::invalid_value(found, &self))
    }
}

impl<const MIN: i128, const MAX: i128> Visitor<'_> for Whole<MIN, MAX> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a whole number from {MIN} to {MAX}")
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<Self, E> {
        self.checked(Some(value.into()), Unexpected::Unsigned(value))
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<Self, E> {
        self.checked(Some(value.into()), Unexpected::Signed(value))
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<Self, E> {
        if value.abs() >= EXACT_FLOATS && (MIN..=MAX).contains(&(value as i128)) {
            return Err(E::custom(format!(
                "{value:e} may have lost digits; write it as an integer"
            )));
        }
        self.checked(exact(value), Unexpected::Float(value))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self, E> {
        self.checked(text.parse().ok(), Unexpected::Other("text"))
    }
}

impl<'de, const MIN: i128, const MAX: i128> Deserialize<'de> for Whole<MIN, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(0))
    }
}

/// A list that is refused as soon as it passes `MAX` items, before it can fill the memory.
#[derive(Debug)]
pub(super) struct Ids<T, const MAX: u32 = MAX_PROMPT_TOKENS>(Vec<T>);

impl<T, const MAX: u32> Deref for Ids<T, MAX> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<'de, T: Deserialize<'de>, const MAX: u32> Visitor<'de> for Ids<T, MAX> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of ids")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element()? {
            if self.0.len() == MAX as usize {
                return Err(A::Error::custom(format!("it is over the limit of {MAX} ids")));
            }
            self.0.push(item);
        }
        Ok(self)
    }
}

impl<'de, T: Deserialize<'de>, const MAX: u32> Deserialize<'de> for Ids<T, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self(Vec::new()))
    }
}

/// A time in milliseconds, from any origin.
#[derive(Debug, Clone, Copy)]
pub(super) struct Millis(pub f64);

impl<'de> Deserialize<'de> for Millis {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let millis = match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => text.parse().ok(),
            other => other.as_f64(),
        };
        let finite = millis.filter(|millis| millis.is_finite());
        finite.map(Self).ok_or_else(|| D::Error::custom("expected a number of milliseconds"))
    }
}

/// A string, or an integer that stands for its digits.
#[derive(Debug)]
pub(super) struct Name(pub Box<str>);

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => Some(text),
            serde_json::Value::Number(number) => {
                number.as_i128().or_else(|| exact(number.as_f64()?)).map(|id| id.to_string())
            }
            _ => None,
        };
        let name = name.ok_or_else(|| D::Error::custom("expected a string or a 64-bit integer"))?;
        Ok(Self(name.into()))
    }
}
