//! Shares moves among layers, so that each goes where it buys the most balance.

use super::layer::Choice;

/// A move that raises its layer's balancedness by less is never worth the copy.
const MIN_GAIN_PER_MOVE: f64 = 1e-5;
/// A move that raises it by this much is worth making even after the goal has been met.
const BARGAIN_PER_MOVE: f64 = 1e-3;

/// A layer's choices, by rising moves and falling peak, and the one taken so far.
pub(super) struct Menu {
    choices: Vec<Choice>,
    taken: usize,
}

impl Menu {
    /// Of two equal choices, the earlier is kept.
    pub(super) fn new(mut choices: Vec<Choice>) -> Self {
        choices.sort_by_key(|choice| (choice.moves, choice.peak.to_bits()));
        choices.dedup_by(|later, earlier| later.peak >= earlier.peak);
        Self { choices, taken: 0 }
    }

    pub(super) fn taken(&self) -> &Choice {
        &self.choices[self.taken]
    }

    /// The affordable later choice with the most gain per move, counting no gain beyond `wanted`.
    fn best_step(&self, moves_left: usize, wanted: f64, least: f64) -> Option<(f64, usize)> {
        let now = self.taken();
        (self.choices.iter().enumerate().skip(self.taken + 1))
            .take_while(|(_, choice)| choice.moves - now.moves <= moves_left)
            .map(|(index, choice)| {
                let (gain, moves) =
                    (balance(choice.peak) - balance(now.peak), (choice.moves - now.moves) as f64);
                (gain / moves, gain.min(wanted) / moves, index)
            })
            .filter(|(rate, ..)| *rate >= least)
            .map(|(_, rate, index)| (rate, index))
            .max_by(|a, b| a.0.total_cmp(&b.0))
    }
}

/// Peaks are in units of the mean GPU load.
pub(super) fn balance(peak: f32) -> f64 {
    1.0 / f64::from(peak)
}

/// Takes the best steps until the layers have gained `wanted` between them, or no step is left.
/// If any gain was wanted, bargains are taken too.
pub(super) fn spend(menus: &mut [Menu], moves: usize, wanted: f64) {
    if wanted > 0.0 {
        let moves_left = take_steps(menus, moves, wanted, MIN_GAIN_PER_MOVE);
        take_steps(menus, moves_left, f64::INFINITY, BARGAIN_PER_MOVE);
    }
}

/// Returns the moves left. No step gains less than `least` per move.
fn take_steps(menus: &mut [Menu], mut moves_left: usize, mut wanted: f64, least: f64) -> usize {
    // A step only loses appeal as the moves and the want shrink, so a stale rate is an upper bound.
    let mut steps: Vec<_> =
        menus.iter().map(|menu| menu.best_step(moves_left, wanted, least)).collect();
    while wanted > 0.0 {
        let open = steps.iter().enumerate().filter_map(|(layer, step)| Some((layer, (*step)?)));
        let Some((layer, step)) = open.max_by(|a, b| a.1.0.total_cmp(&b.1.0)) else { break };
        let menu = &mut menus[layer];
        if menu.best_step(moves_left, wanted, least) == Some(step) {
            let (old, new) = (menu.taken(), &menu.choices[step.1]);
            moves_left -= new.moves - old.moves;
            wanted -= balance(new.peak) - balance(old.peak);
            menu.taken = step.1;
        }
        steps[layer] = menu.best_step(moves_left, wanted, least);
    }
    moves_left
}
