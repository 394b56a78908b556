//! The library on tiny models.

use anyhow::{Context, Result};
use batchloom_engine::{Checkpoint, Files, Sampler, cpu_settings};
use batchloom_runtime::{Request, RequestId, Settings, pool_alloc::TokenCount};
use candle_core::{Device, Tensor};

use crate::{references::References, scenarios, tiny::Tiny};

#[test]
fn a_paged_dense_model_equals_the_unpaged_one() -> Result<()> {
    let tiny = Tiny::dense()?;
    (0..3).try_for_each(|seed| scenarios::run_all(&tiny.references(seed)?))
}

#[test]
fn a_paged_model_with_experts_in_slots_equals_the_unpaged_one() -> Result<()> {
    let tiny = Tiny::moe()?;
    (0..3).try_for_each(|seed| scenarios::run_all(&tiny.references(seed)?))
}

#[test]
fn any_one_case_is_enough_for_every_scenario() -> Result<()> {
    let tiny = Tiny::dense()?;
    for prompt_len in [2, 15, 16, 17, 40] {
        let cases = vec![tiny.case("only", &Vec::from_iter(0..prompt_len), 24)?];
        let tensors = <_>::default();
        scenarios::run_all(&References { model: tiny.name(), revision: None, cases, tensors })?;
    }
    Ok(())
}

#[test]
fn the_comparison_finds_each_kind_of_difference() -> Result<()> {
    let tiny = Tiny::moe()?;
    let failure = |change: &dyn Fn(&mut References) -> Result<()>| {
        let mut references = tiny.references(0)?;
        change(&mut references)?;
        anyhow::Ok(format!("{:#}", scenarios::run_all(&references).err().context("it passed")?))
    };
    let shift = |key: &'static str| {
        move |references: &mut References| {
            let tensor = references.tensors.get_mut(key).context(key)?;
            let one = Tensor::ones((), tensor.dtype(), &Device::Cpu)?;
            *tensor = tensor.broadcast_add(&one)?;
            Ok(())
        }
    };
    let wrong_token = failure(&|references| {
        references.cases[1].output_ids[23] += 1;
        Ok(())
    })?;
    assert!(wrong_token.contains("case1: output 23"), "{wrong_token}");
    let wrong_logit = failure(&|references| {
        references.cases[2].top_logit[0] += 2e-3;
        Ok(())
    })?;
    assert!(wrong_logit.contains("case2: output 0"), "{wrong_logit}");
    assert!(failure(&shift("case3.experts"))?.contains("case3: position 0, layer 0: experts"));
    assert!(failure(&shift("case5.2"))?.contains("case5: hidden state 2"));
    Ok(())
}

#[test]
fn sampled_tokens_depend_on_the_seed_and_not_on_the_schedule() -> Result<()> {
    let tiny = Tiny::dense()?;
    let checkpoint = Checkpoint::open(&Files::new(&tiny.name(), None)?)?;
    let serve = |settings: Settings| {
        let mut server = checkpoint.start(&settings, 1)?;
        for seed in 0..4 {
            server.submit(
                Request::new(RequestId(seed), vec![1, 2, 3], 30),
                Sampler::new(1.0, seed)?,
            )?;
        }
        while server.step()? {}
        let mut replies: Vec<_> = std::iter::from_fn(|| server.take_reply()).collect();
        replies.sort_by_key(|reply| reply.completion.id);
        let outputs: Vec<_> = replies.into_iter().map(|reply| reply.completion.output).collect();
        anyhow::Ok((outputs, server.runtime().stats().retractions))
    };
    let (alone, _) = serve(Settings { max_running: 1, overlap: false, ..cpu_settings() })?;
    let tight =
        Settings { page_size: 1, capacity: Some(40), conservativeness: 0.0, ..cpu_settings() };
    let (crowded, retractions) = serve(tight)?;
    assert!(retractions > 0);
    assert_eq!(alone, crowded);
    assert!(alone.len() == 4 && alone.windows(2).all(|pair| pair[0] != pair[1]), "{alone:?}");
    Ok(())
}

#[test]
fn draws_follow_the_softmax_at_the_temperature() {
    let sampler = Sampler::new(2.0, 7).unwrap();
    let logits = [0.0, 2.0 * 3f32.ln(), f32::NEG_INFINITY];
    let mut counts = [0; 3];
    for position in 0..4000 {
        counts[sampler.sample(&logits, TokenCount(position)).unwrap().0 as usize] += 1;
    }
    assert!((2900..3100).contains(&counts[1]) && counts[2] == 0, "{counts:?}");
}
