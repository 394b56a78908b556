//! Prompts, from the command line or from JSON Lines.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use batchloom_engine::{Message, Tokenizer};
use batchloom_runtime::prefix_cache::Token;
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Deserialize;

/// One line of input. Its options replace those of the command line.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub(crate) struct Prompt {
    /// What messages call it.
    #[serde(skip)]
    pub(crate) origin: String,
    text: Option<String>,
    messages: Option<Vec<Message>>,
    input_ids: Option<Vec<Token>>,
    pub(crate) max_new_tokens: Option<u32>,
    pub(crate) temperature: Option<f32>,
    pub(crate) seed: Option<u64>,
}

impl Prompt {
    pub(crate) fn tokens(&self, tokenizer: &Tokenizer) -> Result<Vec<Token>> {
        match (&self.text, &self.messages, &self.input_ids) {
            (Some(text), None, None) => tokenizer.encode(text),
            (None, Some(messages), None) => tokenizer.encode_chat(messages),
            (None, None, Some(ids)) => Ok(ids.clone()),
            _ => bail!("a prompt needs exactly one of text, messages and input_ids"),
        }
    }
}

pub(crate) fn from_arguments(texts: &[String], raw: bool) -> Vec<Prompt> {
    let prompt = |(number, text): (usize, &String)| Prompt {
        origin: format!("prompt {number}"),
        text: raw.then(|| text.clone()),
        messages: (!raw).then(|| vec![Message { role: "user".into(), content: text.clone() }]),
        ..Prompt::default()
    };
    (1..).zip(texts).map(prompt).collect()
}

pub(crate) fn read(path: &Path) -> Result<Vec<Prompt>> {
    let (name, bytes): (_, Box<dyn Read>) = if path == "-" {
        ("standard input".into(), Box::new(io::stdin()))
    } else {
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        (path.display().to_string(), Box::new(file))
    };
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    let mut prompts = Vec::new();
    for (number, line) in (1..).zip(BufReader::new(text).lines()) {
        let origin = format!("{name}, line {number}");
        let line = line.context(origin.clone())?;
        if !line.trim().is_empty() {
            let prompt = serde_json::from_str(&line).context(origin.clone())?;
            prompts.push(Prompt { origin, ..prompt });
        }
    }
    ensure!(!prompts.is_empty(), "{name} has no prompts");
    Ok(prompts)
}
