//! Turns a trace's text into requests.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use batchloom_pool_alloc::{PageSize, TokenCount};
use batchloom_prefix_cache::Namespace;
use rustc_hash::FxHashMap;
use serde_json::{Deserializer, value::RawValue};

use super::{
    TracePrompt, TraceRequest,
    fields::{Fields, Name},
};

const MAX_SPAN_YEARS: f64 = 10.0;
const YEAR_MILLIS: f64 = 365.25 * 24.0 * 3600.0 * 1000.0;

/// Reads a run of JSON objects, usually one a line, or one JSON array of them.
pub(super) fn requests(name: &str, text: &str, block: PageSize) -> Result<Vec<TraceRequest>> {
    let mut reader = Reader {
        name,
        text,
        block,
        position: 0,
        line: 1,
        numbers: FxHashMap::default(),
        blocks: 0,
        sessions: HashMap::new(),
        requests: Vec::new(),
        timestamps: Vec::new(),
    };
    if text.trim_start().starts_with('[') {
        let items: Vec<&RawValue> = serde_json::from_str(text)
            .with_context(|| format!("{name} is not one JSON array of requests"))?;
        for item in items {
            reader.read_at(item.get().as_ptr().addr() - text.as_ptr().addr())?;
        }
    } else {
        let mut rest = text.trim_start();
        while !rest.is_empty() {
            rest = rest[reader.read_at(text.len() - rest.len())?..].trim_start();
        }
    }
    reader.finish()
}

struct Reader<'a> {
    name: &'a str,
    text: &'a str,
    block: PageSize,
    /// The byte at which the newest request starts, and its line.
    position: usize,
    line: usize,
    /// Hash ids are numbered densely, because a token cannot tell all 64-bit values apart.
    numbers: FxHashMap<i128, u32>,
    blocks: u32,
    sessions: HashMap<Box<str>, u64>,
    requests: Vec<TraceRequest>,
    timestamps: Vec<Option<f64>>,
}

impl Reader<'_> {
    /// Reads the request that starts at this byte, and returns its length in bytes.
    fn read_at(&mut self, position: usize) -> Result<usize> {
        self.line += self.text[self.position..position].matches('\n').count();
        self.position = position;
        let read = parse(&self.text[position..]).and_then(|(fields, bytes)| {
            self.push(fields)?;
            Ok(bytes)
        });
        read.with_context(|| format!("{}, line {}", self.name, self.line))
    }

    fn push(&mut self, fields: Fields) -> Result<()> {
        let prompt = self.prompt(&fields)?;
        ensure!(
            prompt.len().0 > 0 || fields.session.is_some(),
            "field `{}`: a prompt needs at least one token",
            if fields.input_ids.is_some() { "input_ids" } else { "input_length" }
        );
        let output_len = fields.output_length.context("field `output_length` is missing")?;
        let session = fields.session.map(|Name(name)| {
            let next = self.sessions.len() as u64;
            *self.sessions.entry(name).or_insert(next)
        });
        self.timestamps.push(fields.timestamp.map(|millis| millis.0));
        self.requests.push(TraceRequest {
            line: self.line,
            arrival: Duration::ZERO,
            prompt,
            output_len: output_len.0 as u32,
            priority: fields.priority.map(|priority| priority.0 as i32),
            namespace: Namespace {
                salt: fields.salt.map(|name| name.0),
                adapter: fields.adapter.map(|name| name.0),
                ..Namespace::default()
            },
            session,
        });
        Ok(())
    }

    fn prompt(&mut self, fields: &Fields) -> Result<TracePrompt> {
        let stated = fields.input_length.map(|len| TokenCount(len.0 as u32));
        if let Some(ids) = &fields.input_ids {
            let len = TokenCount::of(ids);
            if let Some(stated) = stated.filter(|&stated| stated != len) {
                bail!("field `input_length` is {stated}, but `input_ids` has {len} tokens");
            }
            return Ok(TracePrompt::from_tokens(ids.iter().map(|id| id.0 as u32).collect()));
        }
        let len = stated.context("field `input_length` is missing, and so is `input_ids`")?;
        let ids = fields.hash_ids.as_ref().context("field `hash_ids` is missing")?;
        let (block, needed) = (self.block, self.block.pages_for(len).as_usize());
        ensure!(
            (block.whole_pages(len).as_usize()..=needed).contains(&ids.len()),
            "field `hash_ids` has {} ids, but an `input_length` of {len} needs {needed} with \
             --trace-block {block}",
            ids.len()
        );
        let mut fresh = || {
            self.blocks += 1;
            self.blocks
        };
        // Some exporters hash whole blocks only. The rest is then shared with nothing.
        let numbers = (0..needed).map(|index| match ids.get(index) {
            Some(id) => *self.numbers.entry(id.0).or_insert_with(&mut fresh),
            None => fresh(),
        });
        Ok(TracePrompt::from_blocks(numbers.collect(), block, len))
    }

    /// Counts time from the earliest request. One without a timestamp arrives with the one above.
    fn finish(mut self) -> Result<Vec<TraceRequest>> {
        ensure!(!self.requests.is_empty(), "{} has no requests", self.name);
        let start = self.timestamps.iter().flatten().copied().reduce(f64::min).unwrap_or(0.0);
        let mut millis = 0.0;
        for (request, timestamp) in self.requests.iter_mut().zip(self.timestamps) {
            millis = timestamp.map_or(millis, |timestamp| timestamp - start);
            ensure!(
                millis <= MAX_SPAN_YEARS * YEAR_MILLIS,
                "{}, line {}: field `timestamp` is over {MAX_SPAN_YEARS} years after the earliest; \
                 all must be milliseconds from one origin",
                self.name,
                request.line
            );
            request.arrival = Duration::from_micros((millis * 1000.0).round() as u64);
        }
        Ok(self.requests)
    }
}

/// The JSON object at the start of `text`, and its length in bytes.
fn parse(text: &str) -> Result<(Fields, usize)> {
    ensure!(text.starts_with('{'), "expected a JSON object for each request");
    let mut stream = Deserializer::from_str(text).into_iter();
    if let Some(Ok(fields)) = stream.next() {
        return Ok((fields, stream.byte_offset()));
    }
    // Tracking the path to each value is slow, so it is done only to explain a failure.
    let error = serde_path_to_error::deserialize::<_, Fields>(&mut Deserializer::from_str(text))
        .err()
        .context("this is not a request")?;
    // The parser counts lines from this request, so its own position would mislead.
    let position = format!(" at line {} column {}", error.inner().line(), error.inner().column());
    let cause = error.inner().to_string().replace(&position, "");
    Err(match error.path().to_string().as_str() {
        "." | "?" => anyhow!("{cause}"),
        field => anyhow!("field `{field}`: {cause}"),
    })
}
