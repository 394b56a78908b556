//! How often the router picked each expert.

use crate::Error;

/// Picks per layer and logical expert: finite, and never negative.
///
/// A layer without any picks, such as a dense one, counts in no figure and is not rebalanced.
#[derive(Debug, Clone, PartialEq)]
pub struct Load {
    experts: usize,
    counts: Vec<f64>,
}

impl Load {
    /// Takes one row of counts per layer.
    pub fn new<R: AsRef<[f64]>>(rows: impl IntoIterator<Item = R>) -> Result<Self, Error> {
        let (mut experts, mut counts) = (None, Vec::new());
        for (layer, row) in rows.into_iter().enumerate() {
            let row = row.as_ref();
            Error::check_row(layer, "counts", row.len(), *experts.get_or_insert(row.len()))?;
            if let Some(expert) = row.iter().position(|count| !count.is_finite() || *count < 0.0) {
                return Err(Error::BadCount { layer, expert, count: row[expert] });
            }
            if row.iter().sum::<f64>() > f64::MAX / 2.0 {
                return Err(Error::Overflow(layer));
            }
            counts.extend_from_slice(row);
        }
        let experts = experts.ok_or(Error::Zero("layers"))?;
        Error::check_layers(counts.len().checked_div(experts).ok_or(Error::Zero("experts"))?)?;
        Ok(Self { experts, counts })
    }

    /// The number of layers, idle ones included.
    pub fn layers(&self) -> usize {
        self.counts.len() / self.experts
    }

    /// Logical experts in a layer.
    pub fn experts(&self) -> usize {
        self.experts
    }

    /// Each layer's counts.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[f64]> {
        self.counts.chunks_exact(self.experts)
    }

    /// The layers that have any picks.
    pub fn busy_layers(&self) -> impl Iterator<Item = usize> + '_ {
        self.rows().enumerate().filter(|(_, row)| is_busy(row)).map(|(layer, _)| layer)
    }

    /// The same with nothing counted in these layers.
    pub(crate) fn without(mut self, layers: &[usize]) -> Self {
        layers
            .iter()
            .for_each(|layer| self.counts[layer * self.experts..][..self.experts].fill(0.0));
        self
    }
}

pub(crate) fn is_busy(counts: &[f64]) -> bool {
    counts.iter().any(|&count| count > 0.0)
}

pub(crate) fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}
