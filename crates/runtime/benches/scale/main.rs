//! The control plane's cost as requests, pools and ranks grow: the figures of `docs/scaling.md`.
//!
//! `cargo bench -p batchloom-runtime --bench scale [-- WORD]` runs the cases whose names have WORD.
//! Each has a process of its own, so that its peak memory is its own.

mod experts;
mod requests;

use std::{env, error::Error, fmt, fs, process::Command, time::Duration};

use cpu_time::ThreadTime;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// CPU times of one kind of call.
#[derive(Default)]
struct Times(Vec<Duration>);

impl Times {
    fn mean(&self) -> Duration {
        self.0.iter().sum::<Duration>() / self.0.len().max(1) as u32
    }
}

impl fmt::Display for Times {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let most = self.0.iter().max().copied().unwrap_or_default();
        write!(f, "{:.1?} (most {most:.1?} of {})", self.mean(), self.0.len())
    }
}

fn timed<T>(call: impl FnOnce() -> T) -> (T, Duration) {
    let start = ThreadTime::now();
    (call(), start.elapsed())
}

/// A fixed sequence of numbers below `bound`.
fn random(state: &mut u64, bound: u32) -> u32 {
    *state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
    (((*state >> 32) * u64::from(bound)) >> 32) as u32
}

/// Only Linux tells.
fn peak_memory() -> Option<String> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(format!("{} MiB", line.split_whitespace().next()?.parse::<u64>().ok()? >> 10))
}

fn main() -> Result<()> {
    let requests = requests::CASES.iter().map(|case| (case.to_string(), case as &dyn Case));
    let experts = experts::CASES.iter().map(|case| (case.to_string(), case as &dyn Case));
    let word = env::args().skip(1).find(|arg| !arg.starts_with("--")).unwrap_or_default();
    for (name, case) in requests.chain(experts).filter(|(name, _)| name.contains(&word)) {
        if name == word {
            println!("{name}");
            case.run()?;
            println!("  peak memory   {}", peak_memory().unwrap_or("unknown".into()));
        } else if !Command::new(env::current_exe()?).arg(&name).status()?.success() {
            return Err(format!("{name} failed").into());
        }
    }
    Ok(())
}

/// Its name must not be part of another's.
trait Case: fmt::Display {
    fn run(&self) -> Result<()>;
}
