use std::{error::Error, num::NonZeroUsize};

use batchloom_eplb::{Collective, Load, Placement, Recorder, SingleRank};
use proptest::{collection::vec, prelude::*};

use crate::support::{load, placement, topology};

/// Plays one rank of two: the first call keeps its values, and the second adds them.
#[derive(Default)]
struct Peer(Option<Vec<u64>>);

impl Collective for Peer {
    fn sum(&mut self, values: &mut [u64]) -> Result<(), Box<dyn Error + Send + Sync>> {
        let Some(theirs) = &self.0 else {
            self.0 = Some(values.to_vec());
            return Err("the other rank is late".into());
        };
        assert_eq!(values.len(), theirs.len());
        values.iter_mut().zip(theirs).for_each(|(ours, theirs)| *ours += theirs);
        Ok(())
    }
}

#[test]
fn a_dump_sums_the_ranks_and_ignores_dense_layers() {
    let placement = Placement::trivial(&topology(4, 2, 1), 2, 3).unwrap();
    let [mut first, mut second] = [[3, 3, 0, 0], [0, 2, 1, 3]].map(|counts| {
        let mut recorder = Recorder::new(&placement, None).unwrap();
        recorder.record(1, &counts).unwrap();
        recorder.end_pass();
        recorder
    });
    let mut peer = Peer::default();
    assert!(first.dump(&mut peer).is_err());
    let window = second.dump(&mut peer).unwrap();
    assert_eq!(window.load, load(&[&[0.0; 3], &[6.0, 5.0, 1.0]]));
    assert_eq!(window.utilisation, Some(0.75));
    assert_eq!(second.dump(&mut SingleRank).unwrap().utilisation, None);
    // The failed dump lost nothing.
    assert_eq!(first.dump(&mut SingleRank).unwrap().utilisation, Some(0.5));
}

#[test]
fn bad_shapes_and_huge_buffers_are_refused() {
    let placement = Placement::trivial(&topology(4, 2, 1), 2, 3).unwrap();
    assert!(Recorder::new(&placement, Some(NonZeroUsize::MAX)).is_err());
    let mut recorder = Recorder::new(&placement, None).unwrap();
    assert!(recorder.record(2, &[1; 4]).is_err());
    assert!(recorder.record(0, &[1; 5]).is_err());
    assert!(
        recorder.set_placement(&Placement::trivial(&topology(4, 2, 1), 2, 4).unwrap()).is_err()
    );
    assert_eq!(recorder.counts_mut(), [0; 8]);
}

#[test]
fn the_message_does_not_grow_with_the_cluster_and_the_utilisation_is_recent() {
    let placement = Placement::trivial(&topology(4096, 4096, 1), 16, 2).unwrap();
    let mut recorder = Recorder::new(&placement, None).unwrap();
    // The 32 passes that fit are even, and those before them are not.
    for pass in 0..40 {
        recorder.counts_mut()[..if pass < 8 { 1 } else { 4096 }].fill(1);
        recorder.end_pass();
    }
    let mut peer = Peer::default();
    assert!(recorder.dump(&mut peer).is_err());
    assert_eq!(peer.0.unwrap().len(), 16 * 2 + (1 << 21));
    assert_eq!(recorder.dump(&mut SingleRank).unwrap().utilisation, Some(1.0));
}

proptest! {
    #[test]
    fn counts_are_credited_through_the_map_of_their_pass(
        buffer in 0..6usize,
        runs in vec((0..3usize, prop_oneof![9 => 0..4usize, 1 => 990..1010usize], 0..5u32), 1..12),
    ) {
        let rows: [&[u32]; 3] = [&[0, 1, 2, 0], &[2, 0, 1, 1], &[1, 2, 2, 0]];
        let maps = rows.map(|row| placement(&topology(4, 2, 1), 3, &[row]));
        let mut recorder = Recorder::new(&maps[0], NonZeroUsize::new(buffer)).unwrap();
        let mut passes = Vec::new();
        for (map, length, seed) in runs {
            recorder.set_placement(&maps[map]).unwrap();
            for _ in 0..length {
                let counts = [seed, 1, passes.len() as u32, 7];
                recorder.record(0, &counts).unwrap();
                recorder.end_pass();
                passes.push((map, counts));
            }
            if seed < 2 {
                let mut expected = [0.0; 3];
                for (map, counts) in passes.drain(..).rev().take(if buffer == 0 { usize::MAX } else { buffer }) {
                    rows[map].iter().zip(counts).for_each(|(&e, count)| expected[e as usize] += f64::from(count));
                }
                prop_assert_eq!(recorder.dump(&mut SingleRank).unwrap().load, Load::new([expected]).unwrap());
            }
        }
    }
}
