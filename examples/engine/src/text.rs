//! Between text and tokens: the checkpoint's tokenizer and its chat template.

use std::fs;

use anyhow::{Context, Error, Result};
use batchloom_runtime::prefix_cache::Token;
use minijinja::{Environment, ErrorKind, syntax::SyntaxConfig, value::Serde};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::files::{Files, read_json};

/// One turn of a chat.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    /// What was said.
    pub content: String,
}

/// A checkpoint's tokenizer.
#[derive(Debug)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<String>,
    /// `tokenizer_config.json`, which spells the special tokens that templates name.
    config: Value,
}

impl Tokenizer {
    /// Reads `tokenizer.json`, and the chat template if there is one.
    pub fn load(files: &Files) -> Result<Self> {
        let mut inner: tokenizers::Tokenizer = read_json(&files.require("tokenizer.json")?)?;
        // A prompt that is too long must be refused, and not cut short without a word.
        inner.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
        let config = files.find("tokenizer_config.json")?.map(|path| read_json(&path));
        let config: Value = config.transpose()?.unwrap_or_default();
        let template = match config["chat_template"].as_str() {
            Some(template) => Some(template.into()),
            None => files.find("chat_template.jinja")?.map(fs::read_to_string).transpose()?,
        };
        Ok(Self { inner, template, config })
    }

    /// Plain text, with whatever special tokens the model expects around it.
    pub fn encode(&self, text: &str) -> Result<Vec<Token>> {
        Ok(self.inner.encode(text, true).map_err(Error::from_boxed)?.get_ids().into())
    }

    /// A chat, up to where the assistant's reply begins.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<Token>> {
        let template = self.template.as_ref().context("the model has no chat template")?;
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(|error| {
                minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string())
            })
        });
        let special = |key: &str| self.config[key].get("content").unwrap_or(&self.config[key]);
        let variables = json!({
            "messages": messages,
            "add_generation_prompt": true,
            "bos_token": special("bos_token"),
            "eos_token": special("eos_token"),
        });
        let text =
            jinja.render_str(template, Serde(variables)).context("the chat template failed")?;
        Ok(self.inner.encode(text, false).map_err(Error::from_boxed)?.get_ids().into())
    }

    /// The text of `tokens`, without special ones.
    pub fn decode(&self, tokens: &[Token]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(Error::from_boxed)
    }

    /// Decodes token by token. It holds back the bytes of a character until that is whole.
    pub fn stream(&self) -> impl FnMut(Token) -> Result<String> {
        let mut stream = self.inner.decode_stream(true);
        move |token| Ok(stream.step(token).map_err(Error::from_boxed)?.unwrap_or_default())
    }
}
