//! The planner: pure functions from a load to a placement.
//!
//! A layer is cut into nodes ([`homes`]), and each node is searched from nothing ([`fresh`]) or from
//! its running layout ([`repair`]). A replan gathers many choices per layer, then [`spend`] picks.

mod board;
mod exact;
mod fresh;
mod homes;
mod layer;
mod repair;
mod seat;
mod spend;

use self::{
    board::{NOISE, VACANT},
    layer::{Choice, Layer, Row, scaled},
    seat::seat,
    spend::{Menu, balance, spend},
};
use crate::{Error, Expert, LayerMap, Load, Placement, Topology, load::is_busy};

/// By default a replan aims halfway from greedy packing to [`plan`], but at most this much
/// balancedness above greedy: more is lost to the next change in load, and takes many moves.
const MAX_LEAD: f32 = 0.005;
/// A mean shortfall in balancedness that is left alone, so that rounding never causes a move.
const DEAD_BAND: f64 = 2e-5;
/// Serving stalls during a recovery, so by default it moves one slot in this many at most.
const RECOVERY_SLOTS_PER_MOVE: usize = 8;

/// Places the experts for the best balance, without regard to any running layout.
///
/// No GPU gets an expert twice unless it has more slots than there are experts for it. With groups,
/// a node that has lost too many slots spills as few experts as it can: see [`LayerMap::spilled`].
pub fn plan(load: &Load, topology: &Topology) -> Result<Placement, Error> {
    topology.check_fit(load.experts())?;
    let rows = load.rows().map(|counts| {
        let load = scaled(counts, topology);
        let layer = Layer::new(topology, &load);
        let row = if is_busy(counts) { layer.fresh().row } else { layer.greedy().row };
        unpack(&seat(row, &load, topology))
    });
    Placement::new(topology, load.experts(), rows)
}

/// Changes `current` to suit `load`, moving few weights. A move is one expert received by one GPU.
///
/// Without `max_moves`, it moves only enough to beat the greedy packing that engines use for a new
/// plan; after the loss of a GPU it also stops at an eighth of the slots. With it, it seeks the best
/// balance that so many moves can buy. No layer ends up worse than it is, unless it has to change:
/// to follow `topology`'s dead or revived GPUs, or its groups.
pub fn replan(
    load: &Load,
    topology: &Topology,
    current: &Placement,
    max_moves: Option<usize>,
) -> Result<Placement, Error> {
    topology.check_fit(load.experts())?;
    current.check_load(load)?;
    Error::check_same("slots", current.topology().slots(), topology.slots())?;
    Error::check_same("GPUs", current.topology().gpus(), topology.gpus())?;

    let shared = topology.clone().into();
    let mut layers: Vec<_> = (current.layers().iter().zip(load.rows()))
        .map(|(running, counts)| {
            let row = running.slot_to_expert();
            let kept = LayerMap::new(&shared, load.experts(), 0, row.to_vec()).ok();
            Options::new(topology, &pack(running), kept, counts, max_moves.is_some())
        })
        .collect();

    let busy = load.busy_layers().count();
    let needed: usize = layers.iter().map(|layer| layer.menu.taken().moves).sum();
    let lost_gpus = current.topology().live_gpus().any(|gpu| !topology.is_live(gpu));
    let allowed = match max_moves {
        Some(allowed) => allowed,
        None if lost_gpus => needed.max(busy * topology.slots() / RECOVERY_SLOTS_PER_MOVE),
        None => usize::MAX,
    };
    let mut moves_left =
        allowed.checked_sub(needed).ok_or(Error::TooFewMoves { needed, allowed })?;
    for layer in &mut layers {
        if let Some(regrouped) = layer.regrouped.take_if(|menu| menu.taken().moves <= moves_left) {
            moves_left -= regrouped.taken().moves;
            layer.menu = regrouped;
        }
    }
    let shortfall =
        |layer: &Options| layer.goal.map(|goal| goal - balance(layer.menu.taken().peak));
    let wanted = match layers.iter().filter_map(shortfall).sum() {
        _ if max_moves.is_some() => f64::INFINITY,
        shortfall if shortfall > DEAD_BAND * busy as f64 => shortfall,
        _ => 0.0,
    };
    let mut menus: Vec<_> = layers.into_iter().map(|layer| layer.menu).collect();
    spend(&mut menus, moves_left, wanted);

    let rows = menus.iter().zip(current.layers()).map(|(menu, running)| {
        unpack(&keep_slots(menu.taken().row.clone(), &pack(running), topology.slots_per_gpu()))
    });
    Placement::new(topology, load.experts(), rows)
}

/// What one layer could do.
struct Options {
    menu: Menu,
    /// Replaces `menu`, if the moves allow, in a layer that splits groups without need.
    regrouped: Option<Menu>,
    /// The balancedness that is good enough; `None` for an idle layer.
    goal: Option<f64>,
}

impl Options {
    /// `kept` is `running` on the new topology, if it can serve there as it is.
    fn new(
        topology: &Topology,
        running: &[u16],
        kept: Option<LayerMap>,
        counts: &[f64],
        budgeted: bool,
    ) -> Self {
        let load = scaled(counts, topology);
        let layer = Layer::new(topology, &load);
        let greedy = layer.greedy();
        let stay = kept.as_ref().map(|kept| Choice {
            moves: 0,
            peak: kept.balancedness(counts).map_or(1.0, |balance| balance.recip() as f32),
            row: pack(kept),
        });
        if !is_busy(counts) {
            let mut choices =
                stay.map_or_else(|| layer.choices(running, &greedy, &[]), |stay| vec![stay]);
            choices.truncate(1);
            return Self { menu: Menu::new(choices), regrouped: None, goal: None };
        }

        let fresh = layer.fresh();
        let lead = (greedy.peak - fresh.peak).max(0.0);
        let enough = fresh.peak + lead - (lead / 2.0).min(greedy.peak * greedy.peak * MAX_LEAD);
        let goal = Some(balance(enough));
        let targets = if budgeted {
            let gap =
                (stay.as_ref().map_or(2.0 * fresh.peak, |stay| stay.peak) - fresh.peak).max(0.0);
            vec![fresh.peak, enough + gap * 0.1]
        } else {
            // Aiming past the goal lets layers where moves are cheap make up for those where they are dear.
            vec![(fresh.peak + enough) / 2.0]
        };
        let mut choices = layer.choices(running, &fresh, &targets);
        let (Some(kept), Some(stay)) = (kept, stay) else {
            return Self { menu: Menu::new(choices), regrouped: None, goal };
        };
        let cheapest = choices.iter().min_by_key(|choice| choice.moves).expect("there is a choice");
        let astray = kept.spilled().len();
        if astray > 0 && astray > spilled(topology, counts.len(), &cheapest.row) {
            return Self { menu: Menu::new(vec![stay]), regrouped: Some(Menu::new(choices)), goal };
        }
        let doubled = kept.shared_replicas() > 0 && !budgeted;
        choices.retain(|choice| {
            choice.peak < stay.peak - NOISE || doubled && choice.peak <= stay.peak
        });
        if choices.is_empty() || !doubled {
            choices.insert(0, stay);
        }
        Self { menu: Menu::new(choices), regrouped: None, goal }
    }
}

fn pack(map: &LayerMap) -> Row {
    map.slot_to_expert().iter().map(|held| held.map_or(VACANT, |expert| expert.0 as u16)).collect()
}

fn unpack(row: &[u16]) -> Vec<Option<Expert>> {
    row.iter().map(|&held| (held != VACANT).then_some(Expert(held.into()))).collect()
}

fn spilled(topology: &Topology, experts: usize, row: &[u16]) -> usize {
    LayerMap::new(&topology.clone().into(), experts, 0, unpack(row))
        .map_or(0, |map| map.spilled().len())
}

/// Reorders each GPU's experts so that those it has already stay in their slots.
fn keep_slots(mut row: Row, running: &[u16], width: usize) -> Row {
    for (new, old) in row.chunks_mut(width).zip(running.chunks(width)) {
        for slot in 0..width {
            if new[slot] != old[slot]
                && let Some(from) =
                    (0..width).find(|&from| new[from] == old[slot] && new[from] != old[from])
            {
                new.swap(slot, from);
            }
        }
    }
    row
}
