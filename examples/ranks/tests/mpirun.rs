//! Runs the example as four processes.

use std::{
    collections::HashMap,
    process::{Command, Output},
};

fn mpirun(args: &[&str]) -> Output {
    // Shared memory and loopback only, on however few cores there are.
    let options = "-n 4 --timeout 300 --allow-run-as-root --oversubscribe --mca pml ob1 \
        --mca btl self,vader --mca oob_tcp_if_include lo --mca mpi_yield_when_idle 1";
    let mut command = Command::new("mpirun");
    command.args(options.split_whitespace()).arg(env!("CARGO_BIN_EXE_batchloom-ranks")).args(args);
    command.output().expect("mpirun must be installed: run `cargo xtask scale`")
}

#[test]
fn ranks_stay_in_step_move_weights_and_survive_a_loss() {
    let output = mpirun(&[]);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    let pairs = text.lines().filter_map(|line| line.split_once(": "));
    let figures: HashMap<_, u64> =
        pairs.filter_map(|it| Some((it.0, it.1.parse().ok()?))).collect();
    assert_eq!((figures["requests finished"], figures["ranks left"]), (160, 3));
    assert!(figures["batches equal on all ranks"] > 160);
    assert!(figures["chunks with equal plans and right bytes"] >= 16);
    assert!(figures["bytes that they received"] > 0);
    assert!(figures["experts reloaded after the loss"] > 0);
}

#[test]
fn each_check_fails_on_its_fault() {
    for (fault, message) in [
        ("prompt", "the ranks' batches differ"),
        ("no-sum", "the ranks' plans differ"),
        ("bytes", "has the wrong bytes"),
    ] {
        let output = mpirun(&["--fault", fault]);
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && errors.contains(message), "{fault}: {errors}");
    }
}
