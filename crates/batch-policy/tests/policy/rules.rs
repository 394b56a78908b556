//! What the recorded cases do not reach: wrong types, messages and warnings.

use batchloom_batch_policy::{Eager, Field, Settings, Stage, Value, Warning};

use crate::broken;

fn merged(running: u32) -> Settings {
    Stage::new(running).merge(&Settings::new()).unwrap()
}

#[test]
fn only_integers_are_integers() {
    for value in [Value::from("8"), 8.0.into(), 8.9.into(), true.into(), vec![8].into()] {
        for field in [Field::MaxRunningRequests, Field::CudaGraphMaxBs, Field::TorchCompileMaxBs] {
            let rule = [format!("{field}.not_integer")];
            assert_eq!(
                broken(Stage::new(8).merge(&Settings::new().with(field, value.clone()))),
                rule
            );
            assert_eq!(broken(merged(8).with(field, value.clone()).validate("m", 8)), rule);
        }
        let list = merged(8).with(Field::CudaGraphBs, vec![Value::from(0), value.clone()]);
        assert_eq!(
            broken(list.validate("m", value)),
            ["cuda_graph_bs.not_sequence", "model_buffer_bs.not_integer"]
        );
    }
    for scalar in [Value::from("1,8"), 8.into()] {
        let settings = merged(8).with(Field::CudaGraphBs, scalar);
        assert_eq!(broken(settings.validate("m", 8)), ["cuda_graph_bs.not_sequence"]);
    }
}

#[test]
fn the_text_false_is_not_a_switch() {
    for field in [Field::DisableCudaGraph, Field::EnableTorchCompile] {
        assert_eq!(
            broken(merged(8).with(field, "false").validate("m", 8)),
            [format!("{field}.not_boolean")]
        );
    }
}

#[test]
fn one_error_names_the_model_and_both_numbers_of_every_failure() {
    let settings =
        merged(8).with(Field::MaxRunningRequests, 16).with(Field::CudaGraphBs, vec![1, 4]);
    assert_eq!(
        settings.validate("talker", 12).unwrap_err().to_string(),
        "invalid batch policy for talker:
  cuda_graph_bs.top_mismatch: the largest bucket is 4, but cuda_graph_max_bs is 8
  cuda_graph_max_bs.below_running: 8 is below max_running_requests, 16
  model_buffer_bs.below_running: 12 is below max_running_requests, 16"
    );
}

#[test]
fn a_graph_cap_above_the_buffers_is_a_warning() {
    let settings = merged(32).with(Field::MaxRunningRequests, 20);
    let warnings =
        |settings: &Settings, buffer: u32| settings.validate("m", buffer).unwrap().warnings();
    assert_eq!(warnings(&settings, 20), [Warning::GraphCapAboveBuffer { cap: 32, buffer: 20 }]);
    assert_eq!(warnings(&settings, 32), []);
    assert_eq!(warnings(&settings.with(Field::DisableCudaGraph, true), 20), []);
}

#[test]
fn the_switches_reach_the_policy() {
    let off = merged(8).with(Field::DisableCudaGraph, true).validate("m", 8).unwrap();
    assert_eq!((off.bucket(1), off.compiles(1)), (Err(Eager::GraphsOff), false));
    let on = merged(8).with(Field::EnableTorchCompile, true).validate("m", 8).unwrap();
    assert_eq!((on.compiles(8), on.compiles(9)), (true, false));
}

#[test]
fn unknown_keys_pass_through_unchanged() {
    let text = r#"{"a":{"b":[null,true,-1,0.5,"é"]},"seed":18446744073709551615}"#;
    let overrides: Settings = serde_json::from_str(text).unwrap();
    assert_eq!(serde_json::to_string(&overrides).unwrap(), text);
    let merged = Stage::new(1).merge(&overrides).unwrap();
    assert!(overrides.iter().all(|(key, value)| merged.get(key) == Some(value)));
}

#[test]
fn a_key_given_twice_is_refused() {
    let error = serde_json::from_str::<Settings>(r#"{"dtype":1,"dtype":2}"#).unwrap_err();
    assert!(error.to_string().starts_with("duplicate key `dtype`"));
}
