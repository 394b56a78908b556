//! The command, on tiny models in local folders.

use std::{collections::HashMap, fs, process::Command};

use anyhow::{Context, Result};
use batchloom_runtime::capturer::wire;
use candle_core::{Device, safetensors};
use serde_json::{Value, json};

use crate::tiny::{CONTEXT, HIDDEN, LAYERS, TOP_K, Tiny, VOCABULARY};

/// The exit status, standard output and standard error.
fn engine(model: &str, args: &[&str]) -> Result<(Option<i32>, String, String)> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_engine"));
    let output = command.args(["--model", model, "--max-new-tokens", "8"]).args(args).output()?;
    Ok((output.status.code(), output.stdout.try_into()?, output.stderr.try_into()?))
}

fn answer(tiny: &Tiny, args: &[&str]) -> Result<String> {
    let (status, stdout, stderr) = engine(&tiny.name(), args)?;
    assert!(status == Some(0) && stderr.contains("tokens/s; hit rate"), "{stderr}");
    Ok(stdout)
}

#[track_caller]
fn assert_refused(model: &str, args: &[&str], message: &str) {
    let (status, stdout, stderr) = engine(model, args).unwrap();
    assert!(status == Some(2) && stdout.is_empty() && stderr.contains(message), "{stderr}");
}

fn input(tiny: &Tiny, text: &str) -> Result<String> {
    fs::write(tiny.file("input.jsonl"), text)?;
    Ok(tiny.file("input.jsonl").display().to_string())
}

fn reply(tiny: &Tiny, prompt: &[u32], tokens: usize) -> Result<String> {
    let output = tiny.case("", prompt, tokens)?.output_ids;
    Ok(output.iter().map(|token| format!("w{token}")).collect::<Vec<_>>().join(" "))
}

#[test]
fn replies_come_in_the_order_of_their_prompts() -> Result<()> {
    let tiny = Tiny::dense()?;
    let (plain, chat) = (reply(&tiny, &[7, 8], 8)?, reply(&tiny, &[1, 7, 8, 2], 8)?);
    assert_eq!(answer(&tiny, &["w7 w8"])?, format!("{chat}\n"));
    assert_eq!(answer(&tiny, &["--raw", "w7 w8"])?, format!("{plain}\n"));

    let lines = [
        json!({"text": "w7 w8"}),
        json!({"input_ids": [9], "max_new_tokens": 2}),
        json!({"messages": [{"role": "user", "content": "w7 w8"}]}),
    ];
    let file = input(&tiny, &format!("\u{feff}{}\r\n\n{}\n{}", lines[0], lines[1], lines[2]))?;
    let expected = format!("[1] {plain}\n[2] {}\n[3] {chat}\n", reply(&tiny, &[9], 2)?);
    assert_eq!(answer(&tiny, &["--input", &file])?, expected);
    Ok(())
}

#[test]
fn a_reply_ends_with_the_end_of_sequence_token() -> Result<()> {
    let mut tiny = Tiny::dense()?;
    let output = tiny.case("", &[7, 8], 8)?.output_ids;
    tiny.configure(json!({"eos_token_id": [VOCABULARY, output[3]]}))?;
    let end = output.iter().position(|&token| token == output[3]).context("it is there")?;
    let response: Value = answer(&tiny, &["--json", "--raw", "w7 w8"])?.parse()?;
    assert_eq!(response["output_ids"], json!(output[..=end]));
    assert_eq!(response["meta_info"]["finish_reason"]["type"], "stop");
    let response: Value = answer(&tiny, &["--json", "--raw", "--ignore-eos", "w7 w8"])?.parse()?;
    assert_eq!(response["output_ids"], json!(output));
    Ok(())
}

#[test]
fn a_response_has_experts_and_hidden_states_for_all_but_the_last_token() -> Result<()> {
    let args = ["--json", "--routed-experts", "--hidden-layers", "0,2", "--raw", "w7 w8"];
    let response: Value = answer(&Tiny::moe()?, &args)?.parse()?;
    let experts = response["meta_info"]["routed_experts"].as_str().context("no experts")?;
    assert_eq!(wire::decode_raw(experts, LAYERS, TOP_K)?.shape(), [9, LAYERS, TOP_K]);
    let states = response["meta_info"]["hidden_states"].clone();
    let states: HashMap<String, [[f32; HIDDEN]; 9]> = serde_json::from_value(states)?;
    assert!(["embed", "2", "final"].iter().all(|&tap| states.contains_key(tap)));
    Ok(())
}

#[test]
fn shards_load_like_one_file() -> Result<()> {
    let tiny = Tiny::dense()?;
    let mut weight_map = HashMap::new();
    for (name, tensor) in safetensors::load(tiny.file("model.safetensors"), &Device::Cpu)? {
        let shard = format!("{}.safetensors", weight_map.len());
        tensor.save_safetensors(&name, tiny.file(&shard))?;
        weight_map.insert(name, shard);
    }
    fs::remove_file(tiny.file("model.safetensors"))?;
    assert_refused(&tiny.name(), &["w1"], "has no model.safetensors");
    let index = json!({"weight_map": weight_map}).to_string();
    fs::write(tiny.file("model.safetensors.index.json"), index)?;
    assert_eq!(answer(&tiny, &["--raw", "w7"])?.trim_end(), reply(&tiny, &[7], 8)?);
    Ok(())
}

#[test]
fn a_missing_or_unsupported_model_is_refused_with_the_cause() -> Result<()> {
    assert_refused("./no/such/model", &["w1"], "there is no model folder at `./no/such/model`");
    for (changes, message) in [
        (json!({"model_type": "gpt2"}), "its model_type is \"gpt2\""),
        (json!({"rope_scaling": {"rope_type": "llama3"}}), "its rope_scaling is"),
        (json!({"attention_bias": true}), "its attention_bias is true"),
        (json!({"num_key_value_heads": 3}), "3 KV heads do not divide its 4 heads"),
        (json!({"num_attention_heads": 0}), "num_attention_heads: invalid value"),
        (json!({"intermediate_size": 5}), "do not match its config.json"),
    ] {
        let mut tiny = Tiny::dense()?;
        tiny.configure(changes)?;
        assert_refused(&tiny.name(), &["w1"], message);
    }
    assert_refused(&Tiny::moe()?.name(), &["--gpus", "9", "w1"], "8 experts cannot fill 9 GPUs");
    let tiny = Tiny::dense()?;
    assert_refused(&tiny.name(), &["--json", "--routed-experts", "w1"], "routes to no experts");
    fs::write(tiny.file("model.safetensors"), "cut short")?;
    assert_refused(&tiny.name(), &["w1"], "model.safetensors");
    fs::remove_file(tiny.file("config.json"))?;
    assert_refused(&tiny.name(), &["w1"], "has no config.json");
    Ok(())
}

#[test]
fn a_bad_prompt_is_refused_with_its_line_before_any_reply() -> Result<()> {
    let tiny = Tiny::dense()?;
    for (line, message) in [
        (
            json!({"input_ids": vec![1; CONTEXT]}),
            "prompt and output take 263 positions, but the context has 256",
        ),
        (json!({"input_ids": [VOCABULARY]}), "token 50 is outside the vocabulary of 50"),
        (json!({"text": ""}), "the prompt is empty"),
        (json!({"text": "w1", "input_ids": [1]}), "a prompt needs exactly one of"),
        (json!({"text": "w1", "temperature": -1}), "the temperature must be 0 or more"),
        (json!({"txet": "w1"}), "unknown field `txet`"),
    ] {
        let file = input(&tiny, &format!("{}\n{line}", json!({"text": "w1"})))?;
        assert_refused(&tiny.name(), &["--input", &file], &format!("line 2: {message}"));
    }
    Ok(())
}
