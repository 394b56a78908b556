use std::{fs, process::Command};

use serde_json::{Value, json};

const GOLDEN: &str = include_str!("../../../capturer/tests/capturer/capture_wire.jsonl");
/// The values 1 and 2 in SGLang's format.
const ONE_TWO: &str = "AQAAAAIAAAA=";

struct Decoded {
    code: Option<i32>,
    stdout: String,
    stderr: String,
    npy: Option<Vec<u8>>,
}

fn decode(response: impl ToString, flags: &str) -> Decoded {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("response.json"), response.to_string()).unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_batchloom"))
        .current_dir(&folder)
        .args(["topk", "decode", "response.json"])
        .args(flags.split_whitespace())
        .output()
        .unwrap();
    Decoded {
        code: output.status.code(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
        npy: fs::read(folder.path().join("rows.npy")).ok(),
    }
}

fn values(response: impl ToString, flags: &str) -> Vec<Value> {
    let decoded = decode(response, &format!("--json --layers 1 --k 1 {flags}"));
    assert_eq!(decoded.code, Some(0), "{}", decoded.stderr);
    let values = |line| serde_json::from_str::<Value>(line).unwrap()["values"].take();
    decoded.stdout.lines().map(values).collect()
}

#[test]
fn golden_vectors_decode_to_json_and_npy() {
    for line in GOLDEN.lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let (text, shape) = (&case["base64"], &case["shape"]);
        let (response, flags) = if case["format"] == "raw" {
            let flags = format!("--layers {} --k {}", shape[1], shape[2]);
            (json!({"text": "hi", "meta_info": {"indexer_topk": text}}), flags)
        } else {
            (json!({"choices": [{"index": 0, "routed_experts": text}]}), String::new())
        };
        let decoded = decode(response, &format!("{flags} --json --out rows.npy"));
        let printed: Value = serde_json::from_str(&decoded.stdout).unwrap();
        assert_eq!((&printed["shape"], &printed["values"]), (shape, &case["values"]));
        let saved = batchloom_capturer::wire::from_npy_file(decoded.npy.unwrap()).unwrap();
        assert_eq!((&json!(saved.shape()), &json!(saved.to_vec())), (shape, &case["values"]));
    }
}

#[test]
fn the_table_has_a_line_per_row_and_layer() {
    let table =
        decode(json!({"meta_info": {"routed_experts": ONE_TWO}}), "--layers 2 --k 1").stdout;
    let lines = table.lines().skip(1).map(|line| Vec::from_iter(line.split_whitespace()));
    assert_eq!(Vec::from_iter(lines), [["row", "layer", "#1"], ["0", "0", "1"], ["0", "1", "2"]]);
}

#[test]
fn rows_are_found_in_each_response_shape() {
    let first = json!({"meta_info": {"routed_experts": ONE_TWO, "indexer_topk": null}});
    let second = json!({"choices": [{"text": ""}], "sglext": {"routed_experts": "AwAAAA=="}});
    let both = [json!([1, 2]), json!([3])];
    assert_eq!(values(json!([first, second]), ""), both);
    assert_eq!(values(format!("\u{feff}{first}\r\n\r\n{second}\r\n"), ""), both);
    assert_eq!(values(json!({"choices": [first, first]}), "--index 1"), both[..1]);
    let two_fields = json!({"meta_info": {"routed_experts": ONE_TWO, "indexer_topk": "/////w=="}});
    assert_eq!(values(two_fields, "--field indexer_topk"), [json!([-1])]);
}

#[test]
fn bad_input_names_its_cause_and_leaves_no_output() {
    let sglang = |text: &str| json!({"meta_info": {"indexer_topk": text}});
    let vllm = |text: &Value| json!({"choices": [{"routed_experts": text}]});
    let npy: Value = serde_json::from_str(GOLDEN.lines().last().unwrap()).unwrap();
    let two_fields = json!({"meta_info": {"indexer_topk": "", "routed_experts": ""}});
    let shape = "--layers 1 --k 3 --out rows.npy";
    for (response, flags, cause) in [
        (json!("text"), shape, "not a JSON response"),
        (json!([]), shape, "no response"),
        (json!({"meta_info": {}}), shape, "are missing"),
        (vllm(&Value::Null), "", "are missing"),
        (sglang(""), "--field routed_experts", "`routed_experts` is missing"),
        (two_fields, shape, "--field"),
        (sglang(ONE_TWO), "--k 1", "--layers and --k"),
        (sglang("A*=="), shape, "invalid base64"),
        (sglang("AQID"), shape, "4-byte"),
        (sglang(ONE_TWO), shape, "whole number of rows"),
        (vllm(&json!(ONE_TWO)), "", ".npy file"),
        (vllm(&npy["base64"]), "--k 3", "--k is 3"),
        (json!([sglang(""), sglang("")]), shape, "--index"),
        (json!([sglang(""), {}]), "--layers 1 --k 1", "at index 1"),
        (sglang(""), "--index 1", "only 1"),
    ] {
        let decoded = decode(response, flags);
        assert_eq!((decoded.code, &*decoded.stdout, decoded.npy), (Some(2), "", None), "{cause}");
        assert!(decoded.stderr.contains(cause), "{}", decoded.stderr);
    }
}
