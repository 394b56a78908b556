//! `batchloom replay --metrics` and `--kv-events`.

use std::{collections::HashMap, fs, process::Command};

use serde_json::Value;

fn replay(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_batchloom"));
    command.args(["replay", "--json", "--device", "cpu"]).args(args);
    command
}

fn refusal(args: &[&str]) -> String {
    let output = replay(args).output().unwrap();
    assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn metrics_agree_with_the_report_and_follow_the_naming_rules() {
    let folder = tempfile::tempdir().unwrap();
    let [trace, config, metrics] = ["trace", "config", "metrics"].map(|it| folder.path().join(it));
    let line = |id| format!(r#"{{"input_ids":[1,2,3,4,5,6,7,8,{id}],"output_length":100}}"#);
    fs::write(&trace, Vec::from_iter((0..12).map(line)).join("\n")).unwrap();
    fs::write(&config, "conservativeness = 0.1\n[eplb]\ninterval_passes = 50").unwrap();
    let mut command = replay(&["--page-size", "4", "--capacity", "400"]);
    command.arg(trace).arg("--config").arg(config).arg("--metrics").arg(&metrics);
    let report: Value = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();

    let text = fs::read_to_string(metrics).unwrap();
    let lines = text.lines().filter(|line| line.starts_with("batchloom_"));
    let series: HashMap<_, f64> = lines
        .map(|it| it.rsplit_once(' ').unwrap())
        .map(|it| (it.0, it.1.parse().unwrap()))
        .collect();
    for key in ["steps", "prompt_tokens", "hit_tokens", "output_tokens", "retractions"] {
        assert_eq!(Some(series[&*format!("batchloom_{key}_total")]), report[key].as_f64(), "{key}");
        assert_ne!(report[key], 0, "{key}");
    }
    assert_eq!(series["batchloom_violations_total"], 0.0);
    assert_eq!(series["batchloom_hit_ratio"], report["hit_tokens"].as_f64().unwrap() / 108.0);
    let states = series.iter().filter(|it| it.0.starts_with(r#"batchloom_pool_units{pool="full""#));
    assert_eq!(states.map(|it| it.1).sum::<f64>(), 100.0);
    assert_eq!(series[r#"batchloom_pool_capacity_units{pool="full"}"#], 100.0);
    let balance = |it| series[&*format!(r#"batchloom_expert_balance_ratio{{placement="{it}"}}"#)];
    assert!(0.0 < balance("before") && balance("before") <= balance("after"));

    for name in series.keys().map(|it| it.split('{').next().unwrap()) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        assert!(text.contains(&format!("# TYPE {name} {kind}\n")), "{name}");
        assert!(text.contains(&format!("# HELP {name} ")), "{name}");
    }
}

#[test]
fn metrics_never_replace_the_trace_and_reach_standard_output_once() {
    let trace = tempfile::NamedTempFile::new().unwrap();
    let lines =
        [0, 1200].map(|ms| format!(r#"{{"timestamp":{ms},"input_ids":[1],"output_length":1}}"#));
    fs::write(&trace, lines.join("\n")).unwrap();
    let trace = trace.path().to_str().unwrap();
    assert!(refusal(&[trace, "--metrics", trace]).contains("it is an input"));
    let output = replay(&[trace, "--metrics", "-", "--pace", "1"]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert_eq!(text.matches("\nbatchloom_steps_total ").count(), 1);
}

#[test]
fn a_bad_endpoint_is_refused() {
    assert!(refusal(&["--kv-events", "tcp://127.0.0.1:70000"]).contains("the port `70000`"));
    assert!(refusal(&["--kv-events-form", "array"]).contains("--kv-events <ENDPOINT>"));
}

#[cfg(not(feature = "kv-events"))]
#[test]
fn kv_events_name_their_feature() {
    assert!(refusal(&["--kv-events", "0"]).contains("--features kv-events"));
}

#[cfg(feature = "kv-events")]
#[test]
fn a_paced_replay_publishes_the_pages_that_it_caches() {
    use std::{
        io::{BufRead, BufReader, Write},
        process::Stdio,
    };

    use serde_json::json;

    let mut command = replay(&["-", "--page-size", "2", "--pace", "1", "--kv-events", "0"]);
    command.args(["--kv-events-topic", "kv"]).stdin(Stdio::piped()).stdout(Stdio::null());
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    // The last request only keeps the replay alive until the test ends it.
    let trace = r#"{"timestamp":0,"input_ids":[1,2,3,4,5],"output_length":1}
        {"timestamp":100,"input_ids":[1,2,3],"output_length":1,"salt":"tenant"}
        {"timestamp":60000,"input_ids":[9],"output_length":1}"#;
    child.stdin.take().unwrap().write_all(trace.as_bytes()).unwrap();
    let line = BufReader::new(child.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let endpoint = line.strip_prefix("publishing KV events on ").unwrap();
    assert!(endpoint.starts_with("tcp://127.0.0.1:"));

    let socket = zmq::Context::new().socket(zmq::SUB).unwrap();
    socket.set_rcvtimeo(30_000).unwrap();
    socket.set_subscribe(b"kv").unwrap();
    socket.connect(endpoint).unwrap();
    let mut stored = Vec::new();
    while stored.len() < 2 {
        let payload = &socket.recv_multipart(0).unwrap()[2];
        for event in rmp_serde::from_slice::<(f64, Vec<Value>, u32)>(payload).unwrap().1 {
            match event["type"].as_str() {
                Some("BlockStored") => {
                    stored.push(json!([event["token_ids"], event["cache_salt"]]))
                }
                _ => stored.clear(),
            }
        }
    }
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(json!(stored), json!([[[1, 2, 3, 4], null], [[1, 2], "tenant"]]));
}
