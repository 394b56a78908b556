//! One rank's expert balancer, for a model of 58 layers of 256 experts and a load that drifts.

use std::{fmt, hint::black_box, num::NonZeroUsize, time::Duration};

use batchloom_runtime::{
    WorkerError,
    eplb::{Action, Collective, Config, Gpu, Manager, Placement, Topology, Update},
};

use crate::{Case, Result, Times, random, timed};

const LAYERS: usize = 58;
const EXPERTS: usize = 256;
const REBALANCES: usize = 3;
const RANK: Gpu = Gpu(0);

pub(crate) struct Cluster {
    ranks: usize,
    slots_per_rank: usize,
    /// Below 1, the ranks also sum what the utilisation needs.
    threshold: f64,
}

pub(crate) const CASES: [Cluster; 5] = [
    Cluster { ranks: 32, slots_per_rank: 9, threshold: 1.0 },
    Cluster { ranks: 256, slots_per_rank: 2, threshold: 1.0 },
    Cluster { ranks: 512, slots_per_rank: 2, threshold: 1.0 },
    Cluster { ranks: 1024, slots_per_rank: 2, threshold: 1.0 },
    Cluster { ranks: 1024, slots_per_rank: 2, threshold: 0.999 },
];

impl fmt::Display for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ranks, slots_per_rank, threshold } = self;
        write!(f, "[{ranks} ranks of {slots_per_rank} slots, threshold {threshold}]")
    }
}

/// Notes the size of the message. This rank is given all ranks' counts, so there is nothing to add.
struct Wire(usize);

impl Collective for Wire {
    fn sum(&mut self, values: &mut [u64]) -> std::result::Result<(), WorkerError> {
        self.0 = size_of_val(values);
        Ok(())
    }
}

/// What a rank does for an update, besides moving the bytes.
fn apply(manager: &mut Manager, update: &Update) -> Result<bool> {
    let report = manager.commit(Duration::ZERO)?;
    for (layer, transfers) in &update.layers {
        black_box(transfers.sends(RANK).count() + transfers.receives(RANK).count());
        black_box(Vec::from_iter(manager.dispatch()[*layer].table(RANK)));
    }
    Ok(report.is_some())
}

fn spread(popularity: &[u32], placement: &Placement) -> Vec<u32> {
    let layers = placement.layers().iter().zip(popularity.chunks(EXPERTS));
    let slots = layers.flat_map(|(map, counts)| {
        let share = |expert| map.replicas(expert).len() as u32;
        map.slot_to_expert().iter().map(move |it| it.map_or(0, |it| counts[it.index()] / share(it)))
    });
    slots.collect()
}

impl Case for Cluster {
    fn run(&self) -> Result<()> {
        let topology = Topology::new(self.ranks * self.slots_per_rank, self.ranks, self.ranks / 8)?;
        // The runtime's defaults, with planning on another thread.
        let config = Config {
            threshold: self.threshold,
            buffer_passes: None,
            chunk_layers: NonZeroUsize::new(1),
            planning_passes: 10,
            ..Config::default()
        };
        let mut manager = Manager::new(config, &Placement::trivial(&topology, LAYERS, EXPERTS)?)?;
        let (mut state, mut wire, mut done) = (1, Wire(0), 0);
        let mut popularity =
            Vec::from_iter((0..LAYERS * EXPERTS).map(|_| 500 + random(&mut state, 20).pow(3)));
        let mut counts = spread(&popularity, manager.placement());
        let [mut pass, mut sum, mut plan, mut chunk] = <[Times; 4]>::default();
        while done < REBALANCES {
            manager.counts_mut().copy_from_slice(&counts);
            let (action, time) = timed(|| manager.tick(Duration::ZERO, &mut wire));
            match action? {
                Action::None => pass.0.push(time),
                Action::Plan(job) => {
                    sum.0.push(time);
                    plan.0.push(timed(|| job.run()).1);
                    popularity
                        .iter_mut()
                        .for_each(|it| *it = *it * (90 + random(&mut state, 21)) / 100);
                }
                Action::Update(update) => {
                    let (is_over, applying) = timed(|| apply(&mut manager, &update));
                    chunk.0.push(time + applying);
                    done += usize::from(is_over?);
                    counts = spread(&popularity, manager.placement());
                }
            }
        }
        let (recovered, loss) = timed(|| {
            let update = manager.set_dead([Gpu(5)], Duration::ZERO, &mut Wire(0))?;
            apply(&mut manager, &update.ok_or("a loss changed nothing")?)
        });
        recovered?;
        println!("  pass          {pass}\n  sum           {sum}, of {} KiB", wire.0 >> 10);
        println!("  plan          {plan}\n  chunk         {chunk}\n  lost rank     {loss:.1?}");
        Ok(())
    }
}
