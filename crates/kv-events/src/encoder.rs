//! Decides what a router is told of each event.

use std::borrow::Cow;

use batchloom_prefix_cache::{Event, Namespace};

use crate::{
    Form,
    mirror::Mirror,
    wire::{self, Change, Run},
};

/// Turns one cache's events into payloads. It needs all of them, in order.
///
/// A page that the form cannot tell from a shared one is left out, with all that continue it: those
/// with media or an empty salt or adapter, and in [`Form::Array`] all outside the default namespace.
/// The encoder keeps the tokens of the others, for a [`snapshot`](Self::snapshot).
#[derive(Debug)]
pub struct Encoder {
    form: Form,
    rank: u32,
    mirror: Mirror,
}

impl Encoder {
    /// An encoder for the cache of this data-parallel rank.
    pub fn new(form: Form, rank: u32) -> Self {
        Self { form, rank, mirror: Mirror::default() }
    }

    /// The payload for `events`, or `None` if all of them are left out.
    pub fn encode(&mut self, events: Vec<Event>) -> Option<Vec<u8>> {
        let changes: Vec<_> = events.into_iter().filter_map(|event| self.apply(event)).collect();
        (!changes.is_empty()).then(|| wire::batch(self.form, changes, self.rank))
    }

    /// A payload that clears an index, and fills it with what the payloads so far add up to.
    pub fn snapshot(&self) -> Vec<u8> {
        let stored = self.mirror.runs().map(|run| Change::Stored(Cow::Borrowed(run)));
        wire::batch(self.form, [Change::Cleared].into_iter().chain(stored), self.rank)
    }

    fn apply(&mut self, event: Event) -> Option<Change<'static>> {
        match event {
            Event::Stored { hashes, parent, tokens, namespace, media } => {
                if !media.is_empty() || !self.can_name(&namespace) {
                    return None;
                }
                let run = Run {
                    page_tokens: tokens.len().checked_div(hashes.len())?,
                    hashes: hashes.into_iter().map(u64::cast_signed).collect(),
                    parent: parent.map(u64::cast_signed),
                    tokens,
                    salt: cache_salt(&namespace),
                    adapter: namespace.adapter,
                };
                // A copy, because a later event of the same batch may shorten the run.
                Some(Change::Stored(Cow::Owned(self.mirror.store(run)?.clone())))
            }
            Event::Removed { hashes } => {
                let hashes = hashes.into_iter().map(u64::cast_signed);
                let known: Vec<_> = hashes.filter_map(|hash| self.mirror.remove(hash)).collect();
                (!known.is_empty()).then_some(Change::Removed(known))
            }
            Event::Cleared => {
                self.mirror = Mirror::default();
                Some(Change::Cleared)
            }
        }
    }

    fn can_name(&self, namespace: &Namespace) -> bool {
        match self.form {
            // Routers take an empty name for none.
            Form::Map => {
                [&namespace.salt, &namespace.adapter].iter().all(|it| it.as_deref() != Some(""))
            }
            Form::Array => *namespace == Namespace::default(),
        }
    }
}

/// The `cache_salt` that a namespace's pages are published under, and that a router must ask with.
///
/// It is the salt itself, until the weights have a version. No form has a field for that, so it then
/// becomes `weights:VERSION:SALT`.
pub fn cache_salt(namespace: &Namespace) -> Option<String> {
    const MARK: &str = "weights:";
    let salt = namespace.salt.as_deref();
    if namespace.weights == 0 && !salt.is_some_and(|salt| salt.starts_with(MARK)) {
        return salt.map(str::to_owned);
    }
    Some(format!("{MARK}{}:{}", namespace.weights, salt.unwrap_or_default()))
}
