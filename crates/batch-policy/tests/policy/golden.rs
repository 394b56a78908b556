//! Cases whose results were recorded from sglang-omni's own policy.

use batchloom_batch_policy::{Field, Ladder, Settings, Stage, Value};
use serde_json::{Value as Json, from_value, json};

use crate::broken;

fn run(function: &str, input: &Json) -> (&'static str, Json) {
    let value = |field: Field| from_value::<Value>(input[field.key()].clone()).unwrap();
    let settings =
        |json: &Json| from_value::<Option<Settings>>(json.clone()).unwrap().unwrap_or_default();
    let result = match function {
        "default_buckets" => {
            Ladder::decode(input["max_bs"].as_i64().unwrap()).map(|ladder| json!(ladder.sizes()))
        }
        "merge" => {
            let stage = Stage {
                max_running_requests: value(Field::MaxRunningRequests),
                cuda_graph_max_bs: value(Field::CudaGraphMaxBs),
                torch_compile_max_bs: value(Field::TorchCompileMaxBs),
                defaults: settings(&input["stage_defaults"]),
            };
            stage.merge(&settings(&input["overrides"])).map(|merged| json!(merged))
        }
        _ => {
            let policy = settings(input).validate("model", value(Field::ModelBufferBs));
            return ("failed", json!(broken(policy)));
        }
    };
    match result {
        Ok(output) => ("output", output),
        failed => ("failed", json!(broken(failed))),
    }
}

#[test]
fn all_300_cases_match() {
    let cases: Vec<_> = include_str!("../golden.jsonl").lines().collect();
    assert_eq!(cases.len(), 300);
    for line in cases {
        let case: Json = serde_json::from_str(line).unwrap();
        let (key, result) = run(case["function"].as_str().unwrap(), &case["input"]);
        assert_eq!(result, case[key], "{line}");
    }
}
