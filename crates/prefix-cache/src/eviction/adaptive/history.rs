//! Remembers marks, cached or not, in a table of fixed size.

use super::HORIZON;

const WAYS: usize = 4;
/// A count halves in this many epochs without a sighting.
const HALF_LIFE: u16 = HORIZON as u16 / 2;

/// What is known of one mark. A count of zero is an empty place.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Sighting {
    tag: u16,
    /// When it was last seen. The number wraps.
    pub(super) epoch: u16,
    /// How often it has been seen.
    pub(super) count: u8,
    pub(super) class: u8,
    pub(super) doublings: u8,
}

impl Sighting {
    pub(super) fn new(epoch: u16, count: u8, class: u8, doublings: u8) -> Self {
        Self { tag: 0, epoch, count, class, doublings }
    }
}

#[derive(Debug, Clone, Copy, Default)]
#[repr(align(32))]
struct Bucket([Sighting; WAYS]);

#[derive(Debug)]
pub(super) struct History(Box<[Bucket]>);

impl History {
    pub(super) fn with_bytes(bytes: usize) -> Self {
        Self(vec![Bucket::default(); bytes.div_ceil(size_of::<Bucket>())].into())
    }

    fn bucket(&mut self, hash: u64) -> &mut [Sighting; WAYS] {
        &mut self.0[((u128::from(hash) * self.0.len() as u128) >> 64) as usize].0
    }

    /// How often the mark has been seen.
    pub(super) fn count(&mut self, hash: u64, epoch: u16) -> u8 {
        let faded = |old: &Sighting| {
            old.count.unbounded_shr((epoch.wrapping_sub(old.epoch) / HALF_LIFE).into())
        };
        let counts =
            self.bucket(hash).map(|old| if old.tag == hash as u16 { faded(&old) } else { 0 });
        counts.into_iter().fold(0, u8::max)
    }

    /// Records a sighting in place of the mark's last one, or else of the stalest. Returns the one
    /// replaced, and whether it was of the same mark.
    pub(super) fn replace(&mut self, hash: u64, new: Sighting) -> (Sighting, bool) {
        let (bucket, tag) = (self.bucket(hash), hash as u16);
        let claim = |way: usize| {
            let old = bucket[way];
            let age = u32::from(new.epoch.wrapping_sub(old.epoch)) >> u32::from(old.count > 1);
            let staleness = age | u32::from(old.count == 0) << 16 | u32::from(old.tag == tag) << 17;
            staleness * WAYS as u32 + way as u32
        };
        let way = (0..WAYS).map(claim).fold(0, u32::max) as usize % WAYS;
        let old = std::mem::replace(&mut bucket[way], Sighting { tag, ..new });
        (old, old.tag == tag)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_that_was_seen_again_ages_half_as_fast() {
        let mut history = History::with_bytes(1);
        for (hash, epoch, count) in [(1, 0, 2), (2, 40, 1), (3, 90, 1), (4, 90, 1), (5, 100, 1)] {
            history.replace(hash, Sighting::new(epoch, count, 0, 0));
        }
        assert_eq!([1, 2, 3, 4, 5].map(|hash| history.count(hash, 100)), [2, 0, 1, 1, 1]);
        assert_eq!([1, 2].map(|halvings| history.count(1, halvings * HALF_LIFE)), [1, 0]);
    }
}
