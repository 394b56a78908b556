//! The msgpack of a batch: `[timestamp, events, rank]`.

use std::{borrow::Cow, time::UNIX_EPOCH};

use batchloom_prefix_cache::Token;
use serde::{Serialize, Serializer, ser::SerializeStruct};

const MEDIUM: &str = "GPU";

/// How each event is laid out.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Form {
    /// A map with a `type` key, as in vLLM 0.36 and SGLang 1.0. It names a page's salt and adapter.
    #[default]
    Map,
    /// An array that starts with the type, as in SGLang 0.5. Its readers know no namespaces, so only
    /// pages of the default one are sent.
    Array,
}

/// Pages that follow each other. Hashes are signed, as SGLang's are.
#[derive(Debug, Clone)]
pub(crate) struct Run {
    pub hashes: Vec<i64>,
    pub parent: Option<i64>,
    pub tokens: Vec<Token>,
    pub page_tokens: usize,
    pub adapter: Option<Box<str>>,
    pub salt: Option<String>,
}

#[derive(Debug)]
pub(crate) enum Change<'a> {
    Stored(Cow<'a, Run>),
    Removed(Vec<i64>),
    Cleared,
}

/// Both forms have the same fields in the same order, and the map has the namespace after them.
struct InForm<'a>(Form, Change<'a>);

impl Serialize for InForm<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (form, change) = (self.0, &self.1);
        let (name, len) = match change {
            Change::Stored(_) => ("BlockStored", if form == Form::Map { 9 } else { 7 }),
            Change::Removed(_) => ("BlockRemoved", 3),
            Change::Cleared => ("AllBlocksCleared", 1),
        };
        let mut event = serializer.serialize_struct(name, len)?;
        event.serialize_field("type", name)?;
        match change {
            Change::Stored(run) => {
                event.serialize_field("block_hashes", &run.hashes)?;
                event.serialize_field("parent_block_hash", &run.parent)?;
                event.serialize_field("token_ids", &run.tokens)?;
                event.serialize_field("block_size", &run.page_tokens)?;
                event.serialize_field("lora_id", &None::<u64>)?;
                event.serialize_field("medium", MEDIUM)?;
                if form == Form::Map {
                    event.serialize_field("lora_name", &run.adapter)?;
                    event.serialize_field("cache_salt", &run.salt)?;
                }
            }
            Change::Removed(hashes) => {
                event.serialize_field("block_hashes", hashes)?;
                event.serialize_field("medium", MEDIUM)?;
            }
            Change::Cleared => {}
        }
        event.end()
    }
}

/// One message's payload.
pub(crate) fn batch<'a>(
    form: Form,
    changes: impl IntoIterator<Item = Change<'a>>,
    rank: u32,
) -> Vec<u8> {
    let seconds = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    let batch =
        (seconds, Vec::from_iter(changes.into_iter().map(|change| InForm(form, change))), rank);
    let bytes = match form {
        Form::Map => rmp_serde::to_vec_named(&batch),
        Form::Array => rmp_serde::to_vec(&batch),
    };
    bytes.expect("every length is known, and a Vec takes any bytes")
}
