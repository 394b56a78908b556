//! The figures of a placement under a load, as a table, JSON or a page.

use std::path::Path;

use anyhow::Result;
use batchloom_eplb::{LayerMap, Load, Placement, Source, StaticDispatch, Transfers};
use serde::Serialize;

use crate::{
    html::{Axis, Marks, Page, Scale, Series},
    output::{self, Format, grouped},
};

/// Layers without load count in no figure. Balancedness is null if no layer has any.
#[derive(Debug, Serialize)]
pub(super) struct Figures {
    layers: usize,
    balancedness: Option<f64>,
    worst_layer: Option<f64>,
    static_balancedness: Option<f64>,
    sglang_balancedness: Option<f64>,
    same_gpu: usize,
    pub(super) spilled: usize,
}

impl Figures {
    fn new(placement: &Placement, load: &Load) -> Result<Self> {
        let (mut by_table, mut by_nearest) = (Vec::new(), Vec::new());
        for (_, map, counts) in busy(placement, load) {
            by_table.extend(StaticDispatch::new(map, Some(counts))?.balancedness(counts));
            by_nearest.extend(map.nearest_balancedness(counts));
        }
        let layers = by_table.len();
        let mean =
            |values: &[f64]| (layers > 0).then(|| values.iter().sum::<f64>() / layers as f64);
        Ok(Self {
            layers,
            balancedness: placement.balancedness(load)?,
            worst_layer: by_layer(placement, load).map(|point| point.1).reduce(f64::min),
            static_balancedness: mean(&by_table),
            sglang_balancedness: mean(&by_nearest),
            same_gpu: busy(placement, load).map(|(_, map, _)| map.shared_replicas()).sum(),
            spilled: busy(placement, load).map(|(_, map, _)| map.spilled().len()).sum(),
        })
    }
}

/// Copies of weights that GPUs must receive.
#[derive(Debug, Default, Serialize)]
struct Moves {
    moved: usize,
    moved_fraction: f64,
    moved_cross_node: usize,
    reloaded: usize,
}

impl Moves {
    fn new(previous: &Placement, placement: &Placement, load: &Load) -> Result<Self> {
        let (mut moves, topology) = (Self::default(), placement.topology());
        let node = |slot| topology.node_of(topology.gpu_of(slot));
        for (layer, map, _) in busy(placement, load) {
            let transfers = Transfers::new(&previous.layers()[layer], map)?;
            let messages = transfers.messages().iter();
            moves.moved += map.moves_from(&previous.layers()[layer]);
            moves.moved_cross_node += messages.filter(|m| node(m.from) != node(m.to)).count();
            moves.reloaded += transfers.sources().iter().filter(|&&s| s == Source::Reload).count();
        }
        let slots = load.busy_layers().count().max(1) * topology.slots();
        moves.moved_fraction = moves.moved as f64 / slots as f64;
        Ok(moves)
    }
}

/// A placement beside the previous one or, without that, the one that engines start with.
#[derive(Debug, Serialize)]
pub(super) struct Score<'a> {
    #[serde(flatten)]
    pub(super) after: Figures,
    #[serde(flatten)]
    moves: Option<Moves>,
    before: Figures,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) server_flags: Option<String>,
    #[serde(skip)]
    load: &'a Load,
    #[serde(skip)]
    placements: [(&'static str, Placement); 2],
}

impl<'a> Score<'a> {
    pub(super) fn new(
        load: &'a Load,
        placement: &Placement,
        previous: Option<Placement>,
    ) -> Result<Self> {
        let moves = previous.as_ref().map(|old| Moves::new(old, placement, load)).transpose()?;
        let before = match previous {
            Some(previous) => ("previous", previous),
            None => (
                "trivial",
                Placement::trivial(placement.topology(), load.layers(), load.experts())?,
            ),
        };
        Ok(Self {
            after: Figures::new(placement, load)?,
            moves,
            before: Figures::new(&before.1, load)?,
            server_flags: None,
            load,
            placements: [before, ("this placement", placement.clone())],
        })
    }

    pub(super) fn print(&self, format: Format) -> Result<()> {
        if format == Format::Json {
            return output::print_json(self);
        }
        output::print_table(&self.header(), self.rows())?;
        self.server_flags
            .iter()
            .try_for_each(|flags| output::print(format!("\nServer flags: {flags}")))
    }

    pub(super) fn write_page(&self, path: &Path, load_name: &str) -> Result<()> {
        let topology = self.placements[1].1.topology();
        let mut page = Page::new(&format!("Expert placement for {load_name}"));
        page.paragraph(&format!(
            "Layers with load: {}. Experts: {}. Slots: {}. GPUs: {}. Nodes: {}. Balancedness is the \
             mean GPU load over the highest, averaged over layers.",
            self.after.layers,
            self.load.experts(),
            topology.slots(),
            topology.gpus(),
            topology.nodes()
        ));
        page.table(&self.header(), self.rows());
        if let Some(flags) = &self.server_flags {
            page.paragraph(&format!("Server flags: {flags}"));
        }
        let series = |points: &dyn Fn(&Placement) -> Vec<(f64, f64)>| {
            self.placements.each_ref().map(|(name, placement)| Series::new(name, points(placement)))
        };
        let whole = |label| Axis { label, scale: Scale::Whole };
        let y = Axis { label: "balancedness", scale: Scale::Plain };
        let balance = series(&|placement| by_layer(placement, self.load).collect());
        page.heading("Balance by layer").chart(Marks::Lines, whole("layer"), y, &balance)?;

        // Bars thinner than a pixel or two cannot be read.
        let marks = if topology.gpus() <= 144 { Marks::Bars } else { Marks::Lines };
        let y = Axis { label: "load, of the mean GPU's", scale: Scale::Percent };
        // A sum over layers would look even when no layer is, so single layers are drawn.
        let mut ranked = balance[0].points.clone();
        ranked.sort_by(|a, b| a.1.total_cmp(&b.1));
        for (nth, which) in
            [(0, "worst"), (ranked.len() / 2, "median")].into_iter().take(ranked.len())
        {
            let layer = ranked[nth].0 as usize;
            let counts = self.load.rows().nth(layer).unwrap_or_default();
            let loads = series(&|placement| relative_loads(&placement.layers()[layer], counts));
            let before = self.placements[0].0;
            page.heading(&format!(
                "GPU load in layer {layer}, the {which} of the {before} placement"
            ));
            page.chart(marks, whole("GPU"), y, &loads)?;
        }
        page.write(path)
    }

    fn header(&self) -> [&str; 3] {
        ["", self.placements[0].0, self.placements[1].0]
    }

    fn rows(&self) -> Vec<Vec<String>> {
        let ratio = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.4}"));
        let count = |value: usize| grouped(value as u64);
        let both = |label: &str, cell: &dyn Fn(&Figures) -> String| {
            vec![label.into(), cell(&self.before), cell(&self.after)]
        };
        let mut rows = vec![
            both("balancedness", &|figures| ratio(figures.balancedness)),
            both("in the worst layer", &|figures| ratio(figures.worst_layer)),
            both("with batchloom's static dispatch", &|figures| ratio(figures.static_balancedness)),
            both("with SGLang's dynamic dispatch", &|figures| ratio(figures.sglang_balancedness)),
            both("replicas sharing a GPU", &|figures| count(figures.same_gpu)),
        ];
        if self.placements[1].1.topology().groups().is_some() {
            rows.push(both("experts outside their group's node", &|figures| {
                count(figures.spilled)
            }));
        }
        if let Some(moves) = &self.moves {
            let cells = [
                ("copies moved", count(moves.moved)),
                ("as a share of the slots", format!("{:.1}%", 100.0 * moves.moved_fraction)),
                ("from another node", count(moves.moved_cross_node)),
                ("from the checkpoint", count(moves.reloaded)),
            ];
            rows.extend(cells.map(|(label, cell)| vec![label.into(), String::new(), cell]));
        }
        rows
    }
}

fn busy<'a>(
    placement: &'a Placement,
    load: &'a Load,
) -> impl Iterator<Item = (usize, &'a LayerMap, &'a [f64])> {
    let rows: Vec<_> = load.rows().collect();
    load.busy_layers().map(move |layer| (layer, &placement.layers()[layer], rows[layer]))
}

fn by_layer<'a>(placement: &'a Placement, load: &'a Load) -> impl Iterator<Item = (f64, f64)> {
    busy(placement, load)
        .filter_map(|(layer, map, counts)| Some((layer as f64, map.balancedness(counts)?)))
}

fn relative_loads(map: &LayerMap, counts: &[f64]) -> Vec<(f64, f64)> {
    let mean = counts.iter().sum::<f64>() / map.topology().live_gpus().count() as f64;
    (0..).zip(map.gpu_loads(counts)).map(|(gpu, load)| (f64::from(gpu), load / mean)).collect()
}
