//! Reference outputs, and how a reply is compared with one. `references/README.md` has the form.

use std::{
    collections::{BTreeSet, HashMap},
    fs, iter,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use batchloom_engine::Reply;
use batchloom_runtime::{
    HiddenStates,
    capturer::{Rows, hidden::Tap, wire},
};
use candle_core::{Device, Tensor, safetensors};
use serde::Deserialize;

const LOGIT_TOLERANCE: f32 = 1e-3;
/// As a share of the largest value in a position's state.
const HIDDEN_TOLERANCE: f32 = 1e-4;
/// Router logits this close may swap places through rounding alone.
const ROUTER_TIE: f32 = 1e-4;

#[derive(Debug, Clone, Deserialize)]
pub(crate) struct Case {
    pub(crate) id: String,
    pub(crate) prompt_ids: Vec<u32>,
    pub(crate) output_ids: Vec<u32>,
    pub(crate) top_logit: Vec<f32>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct References {
    pub(crate) model: String,
    pub(crate) revision: Option<String>,
    pub(crate) cases: Vec<Case>,
    /// Routing and hidden states, as `<case>.<what>`.
    #[serde(skip)]
    pub(crate) tensors: HashMap<String, Tensor>,
}

/// How close some replies came.
#[derive(Debug, Default)]
pub(crate) struct Agreement {
    pub(crate) logit_error: f32,
    pub(crate) hidden_error: Option<f32>,
    pub(crate) expert_sets: usize,
    /// Routing that rounding decided the other way. Nothing that depends on it is compared.
    pub(crate) ties: Vec<String>,
}

impl References {
    pub(crate) fn read(folder: &Path, set: &str) -> Result<Self> {
        let path = folder.join(format!("{set}.json"));
        let read = || anyhow::Ok(serde_json::from_slice::<Self>(&fs::read(&path)?)?);
        let mut references = read().with_context(|| format!("cannot read {}", path.display()))?;
        for kind in ["routing", "hidden"] {
            let path = folder.join(format!("{set}_{kind}.safetensors"));
            if path.exists() {
                references.tensors.extend(safetensors::load(path, &Device::Cpu)?);
            }
        }
        Ok(references)
    }

    fn tensor(&self, case: &Case, what: impl std::fmt::Display) -> Result<&Tensor> {
        let key = format!("{}.{what}", case.id);
        self.tensors.get(&key).with_context(|| format!("the references have no tensor {key}"))
    }

    /// The layers whose inputs are known for some case, ascending.
    pub(crate) fn hidden_layers(&self) -> Vec<usize> {
        let layers = self.tensors.keys().filter_map(|key| key.rsplit('.').next()?.parse().ok());
        layers.collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The first position whose hidden states are known. They go on to the prompt's end.
    pub(crate) fn hidden_from(&self, case: &Case) -> Option<usize> {
        Some(case.prompt_ids.len() - self.tensor(case, "final").ok()?.dims()[0])
    }

    pub(crate) fn compare(&self, case: &Case, reply: &Reply, so_far: &mut Agreement) -> Result<()> {
        let Reply { completion, top_logits } = reply;
        let (tokens, logits) = (completion.output.len(), top_logits.len());
        ensure!(tokens == case.output_ids.len() && logits == tokens, "got {tokens} tokens");
        let tie = match &completion.rows {
            Some(rows) => self.compare_experts(case, &rows.clone()?, so_far)?,
            None => None,
        };
        let undisturbed = tie.map_or(tokens, |at| (at + 1).saturating_sub(case.prompt_ids.len()));
        let mut first_difference = None;
        for (step, (&token, &logit)) in iter::zip(&completion.output, top_logits).enumerate() {
            let got = (token, logit);
            let wanted = (case.output_ids[step], case.top_logit[step]);
            let error = (got.1 - wanted.1).abs();
            if got.0 == wanted.0 && error <= LOGIT_TOLERANCE {
                so_far.logit_error = so_far.logit_error.max(error);
                continue;
            }
            let difference =
                format!("output {step} has token and top logit {got:?}, not {wanted:?}");
            ensure!(step >= undisturbed, difference);
            first_difference.get_or_insert(difference);
        }
        so_far.ties.extend(first_difference.map(|it| format!("{}: after the tie, {it}", case.id)));
        if tie.is_none_or(|position| position >= case.prompt_ids.len()) {
            self.compare_hidden(case, &completion.hidden, so_far)?;
        }
        Ok(())
    }

    /// Returns the position of the first tie that went the other way.
    fn compare_experts(
        &self,
        case: &Case,
        rows: &Rows,
        so_far: &mut Agreement,
    ) -> Result<Option<usize>> {
        let wanted = self.tensor(case, "experts")?;
        let (_, layers, k) = wanted.dims3()?;
        // Through the wire format, as a trainer would get them.
        let rows = wire::decode_raw(&wire::encode_raw(rows), layers, k)?;
        ensure!(rows.shape() == wanted.dims(), "the routed experts have shape {:?}", rows.shape());
        let runners_up = self.tensor(case, "next_expert")?.to_vec2::<u8>()?;
        let margins = self.tensor(case, "router_margin")?.to_vec2::<f32>()?;
        let set = |ids: &[u8]| ids.iter().map(|&id| i32::from(id)).collect::<BTreeSet<_>>();
        for (position, row) in wanted.to_vec3::<u8>()?.into_iter().enumerate() {
            for (layer, mut wanted) in row.into_iter().enumerate() {
                let got: BTreeSet<_> = rows.get(position, layer).into_iter().flatten().collect();
                if got == set(&wanted) {
                    so_far.expert_sets += 1;
                    continue;
                }
                let difference =
                    format!("position {position}, layer {layer}: experts {got:?}, not {wanted:?}");
                wanted[k - 1] = runners_up[position][layer];
                ensure!(margins[position][layer] < ROUTER_TIE && got == set(&wanted), difference);
                so_far.ties.push(format!("{}: {difference}", case.id));
                return Ok(Some(position));
            }
        }
        Ok(None)
    }

    fn compare_hidden(
        &self,
        case: &Case,
        got: &HiddenStates,
        so_far: &mut Agreement,
    ) -> Result<()> {
        for (tap, values) in got {
            let wanted = match tap {
                Tap::Input(layer) => self.tensor(case, layer)?,
                Tap::Final => self.tensor(case, "final")?,
            };
            let (known, width) = wanted.dims2()?;
            let positions = known + case.output_ids.len() - 1;
            ensure!(
                values.len() == positions * width,
                "hidden state {tap} has {} values",
                values.len()
            );
            for (got, wanted) in iter::zip(values.chunks(width), wanted.to_vec2::<f32>()?) {
                let largest = wanted.iter().fold(0.0, |most, value| value.abs().max(most));
                for (got, wanted) in iter::zip(got, wanted) {
                    let error = (got - wanted).abs() / largest;
                    ensure!(
                        error <= HIDDEN_TOLERANCE,
                        "hidden state {tap} has {got}, not {wanted}"
                    );
                    so_far.hidden_error = Some(so_far.hidden_error.unwrap_or(0.0).max(error));
                }
            }
        }
        Ok(())
    }
}
