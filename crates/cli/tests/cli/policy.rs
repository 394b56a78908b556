use std::{
    io::{Seek, Write},
    process::Command,
};

use serde_json::{Value, json};

/// Exit code, standard output and standard error of `batchloom policy ARGS < input`.
fn policy(args: &[&str], input: impl ToString) -> (i32, String, String) {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input.to_string().as_bytes()).unwrap();
    stdin.rewind().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_batchloom"));
    let output = command.arg("policy").args(args).stdin(stdin).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[test]
fn all_300_golden_cases_match() {
    let cases: Vec<_> = include_str!("../../../batch-policy/tests/golden.jsonl").lines().collect();
    assert_eq!(cases.len(), 300);
    for line in cases {
        let case: Value = serde_json::from_str(line).unwrap();
        let (code, printed, _) = match case["function"].as_str().unwrap() {
            "default_buckets" => {
                policy(&["buckets", &case["input"]["max_bs"].to_string(), "--json"], "")
            }
            function => policy(&[function, "-", "--json"], &case["input"]),
        };
        let printed: Value = serde_json::from_str(&printed).unwrap();
        assert_eq!(
            (&printed["output"], &printed["failed"]),
            (&case["output"], &case["failed"]),
            "{line}"
        );
        assert_eq!(code, i32::from(case["failed"].get(0).is_some()), "{line}");
    }
}

#[test]
fn results_are_readable_without_json() {
    assert_eq!(policy(&["buckets", "20"], "").1, "[1, 2, 4, 8, 12, 16, 20]\n");
    assert!(policy(&["buckets", "1K", "--ladder", "prefill"], "").1.ends_with("896, 960, 1024]\n"));
    let (_, merged, _) = policy(&["merge", "-"], json!({"max_running_requests": 3}));
    assert!(merged.starts_with("cuda_graph_bs         [1, 2, 3]\ncuda_graph_max_bs     3\n"));
    let short = json!({"max_running_requests": 4, "cuda_graph_max_bs": 2, "cuda_graph_bs": [2]});
    let (code, report, _) = policy(&["validate", "-"], short);
    assert_eq!((code, report.contains("2 is below max_running_requests, 4")), (1, true));
}

#[test]
fn merged_settings_can_be_piped_into_validate_and_warnings_go_to_standard_error() {
    let overrides =
        json!({"cuda_graph_max_bs": 16, "model_buffer_bs": 12, "share": 0.9856906946328695});
    let (_, merged, _) = policy(
        &["merge", "-", "--json"],
        json!({"max_running_requests": 12, "overrides": overrides}),
    );
    assert!(merged.contains("0.9856906946328695"));
    let (code, report, warnings) = policy(&["validate", "-"], merged);
    assert_eq!((code, &*report), (0, "valid: request limit 12, largest bucket 16, graphs 6\n"));
    assert!(
        warnings.contains("16, is above model_buffer_bs, 12") && warnings.contains("keys: share")
    );
}

#[test]
fn bad_input_exits_with_2_and_names_the_cause() {
    let limit = "2000000000 is over the limit of 1048576";
    for (args, input, cause) in [
        (["buckets", "2000000000"], "", limit),
        (["merge", "-"], r#"{"max_running_requests": 2000000000}"#, limit),
        (["validate", "-"], r#"{"cuda_graph_max_bs": 2000000000}"#, limit),
        (["buckets", "1.5"], "", "expected a whole number"),
        (["merge", "-"], r#"{"override": {}}"#, "unknown key `override`"),
        (["merge", "-"], r#"{"overrides": []}"#, "`overrides` must be an object"),
        (["merge", "-"], r#"{"overrides": {"a": 1, "a": 2}}"#, "duplicate key `a`"),
        (["validate", "-"], "{\n\"a\": }", "line 2"),
        (["validate", "-"], "[]", "not one JSON object"),
        (["validate", "missing.json"], "", "cannot open missing.json"),
    ] {
        let (code, printed, error) = policy(&args, input);
        assert_eq!((code, &*printed, error.contains(cause)), (2, "", true), "{error}");
    }
}
