//! Everything that crosses between ranks. An engine on GPUs puts NCCL here.

use std::{
    cell::RefCell,
    fmt::Debug,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use anyhow::{Result, ensure};
use batchloom_runtime::{
    WorkerError,
    eplb::{Collective, Gpu},
};
use mpi::{
    collective::SystemOperation,
    request::{self, WaitGuard},
    topology::{Color, SimpleCommunicator},
    traits::*,
};

thread_local! {
    /// MPI's communicators must stay on their thread, while an engine may move to another.
    static LIVE: RefCell<SimpleCommunicator> = RefCell::new(SimpleCommunicator::world());
}

/// The ranks that have not been marked dead.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Live;

impl Collective for Live {
    fn sum(&mut self, values: &mut [u64]) -> Result<(), WorkerError> {
        let own = values.to_vec();
        LIVE.with_borrow(|live| live.all_reduce_into(&own, values, SystemOperation::sum()));
        Ok(())
    }
}

impl Live {
    /// Gives every rank the first one's values.
    pub(crate) fn broadcast(self, values: &mut Vec<u32>) {
        LIVE.with_borrow(|live| {
            let (first, mut len) = (live.process_at_rank(0), values.len());
            first.broadcast_into(&mut len);
            values.resize(len, 0);
            first.broadcast_into(values);
        });
    }

    /// Fails unless all ranks pass the same value. It is this example's proof; an engine needs none.
    pub(crate) fn agree(self, what: &str, value: &impl Debug) -> Result<()> {
        let own = BuildHasherDefault::<DefaultHasher>::new().hash_one(format!("{value:?}"));
        LIVE.with_borrow(|live| {
            let mut all = vec![0; live.size() as usize];
            live.all_gather_into(&own, &mut all);
            ensure!(all.iter().all(|&hash| hash == own), "the ranks' {what} differ");
            Ok(())
        })
    }

    /// All live ranks call it, and those that pass `true` go on without the others.
    pub(crate) fn regroup(self, stays: bool) {
        let color = if stays { Color::with_value(0) } else { Color::undefined() };
        let rest = LIVE.with_borrow(|live| live.split_by_color(color));
        LIVE.set(rest.unwrap_or_else(SimpleCommunicator::self_comm));
    }

    /// A communicator may not outlive MPI.
    pub(crate) fn close(self) {
        LIVE.set(SimpleCommunicator::self_comm());
    }
}

/// Posts all sends and receives at once, so that cycles cannot deadlock, and waits for them. Two
/// ranks list their messages in the same order, so no tags are needed.
pub(crate) fn exchange(sends: &[(Gpu, &[u8])], receives: &mut [(Gpu, Vec<u8>)]) {
    let world = SimpleCommunicator::world();
    let process = |gpu: Gpu| world.process_at_rank(gpu.0 as i32);
    request::scope(|scope| {
        let mut pending = Vec::new();
        for (from, bytes) in receives {
            let request = process(*from).immediate_receive_into(scope, bytes.as_mut_slice());
            pending.push(WaitGuard::from(request));
        }
        for &(to, bytes) in sends {
            pending.push(WaitGuard::from(process(to).immediate_send(scope, bytes)));
        }
    });
}
