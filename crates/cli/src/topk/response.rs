//! Finds captured rows in the response shapes of SGLang and vLLM.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Deserializer;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub(super) enum Field {
    IndexerTopk,
    RoutedExperts,
}

impl Field {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::IndexerTopk => "indexer_topk",
            Self::RoutedExperts => "routed_experts",
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Wire {
    Raw,
    Npy,
}

pub(super) struct Encoded {
    pub(super) wire: Wire,
    pub(super) text: String,
}

/// The rows of one generated sequence.
pub(super) struct Output {
    indexer_topk: Option<Encoded>,
    routed_experts: Option<Encoded>,
}

const WHY_MISSING: &str = "capture must be on in the server and asked for by the request, \
                           which must not be aborted before its first step";

impl Output {
    pub(super) fn get(&self, field: Field) -> Result<&Encoded> {
        let encoded = match field {
            Field::IndexerTopk => &self.indexer_topk,
            Field::RoutedExperts => &self.routed_experts,
        };
        encoded.as_ref().with_context(|| format!("`{}` is missing: {WHY_MISSING}", field.name()))
    }

    fn new(sglang: Option<Fields>, vllm_experts: Option<String>) -> Self {
        let Fields { indexer_topk, routed_experts } = sglang.unwrap_or_default();
        let raw = |text| Encoded { wire: Wire::Raw, text };
        let npy = vllm_experts.map(|text| Encoded { wire: Wire::Npy, text });
        Self {
            indexer_topk: indexer_topk.map(raw),
            routed_experts: npy.or(routed_experts.map(raw)),
        }
    }
}

/// The field to decode when the user named none.
pub(super) fn only_field(outputs: &[Output]) -> Result<Field> {
    let has = |field| outputs.iter().any(|output| output.get(field).is_ok());
    match (has(Field::IndexerTopk), has(Field::RoutedExperts)) {
        (true, false) => Ok(Field::IndexerTopk),
        (false, true) => Ok(Field::RoutedExperts),
        (true, true) => bail!("it has `indexer_topk` and `routed_experts`; choose with --field"),
        (false, false) => bail!("`indexer_topk` and `routed_experts` are missing: {WHY_MISSING}"),
    }
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct Fields {
    indexer_topk: Option<String>,
    routed_experts: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "a choice object")]
struct Choice {
    routed_experts: Option<String>,
    meta_info: Option<Fields>,
}

#[derive(Deserialize)]
#[serde(expecting = "a response object")]
struct Response {
    meta_info: Option<Fields>,
    /// Where SGLang's OpenAI-compatible endpoints put the first choice's rows.
    sglext: Option<Fields>,
    choices: Option<Vec<Choice>>,
}

impl Response {
    fn outputs(self) -> Vec<Output> {
        let choices = self.choices.into_iter().flatten();
        let choices: Vec<_> =
            choices.map(|choice| Output::new(choice.meta_info, choice.routed_experts)).collect();
        let has_rows = |one: &Output| one.indexer_topk.is_some() || one.routed_experts.is_some();
        let whole = Output::new(self.meta_info.or(self.sglext), None);
        let use_choices = choices.iter().any(has_rows) || !(choices.is_empty() || has_rows(&whole));
        if use_choices { choices } else { vec![whole] }
    }
}

/// Every sequence in a response, a list of responses, or one response per line.
pub(super) fn parse(text: &str) -> Result<Vec<Output>> {
    let responses: serde_json::Result<Vec<Response>> = if text.trim_start().starts_with('[') {
        serde_json::from_str(text)
    } else {
        Deserializer::from_str(text).into_iter().collect()
    };
    let responses = responses.context("it is not a JSON response")?;
    ensure!(!responses.is_empty(), "it holds no response");
    Ok(responses.into_iter().flat_map(Response::outputs).collect())
}
