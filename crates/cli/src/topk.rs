//! `batchloom topk`: captured rows in a server's saved response.

mod response;

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use batchloom_capturer::{Rows, wire};
use serde::Serialize;

use self::response::{Encoded, Field, Wire};
use crate::{
    Verdict, input,
    output::{self, Format},
};

const LIMIT_MIB: u64 = 2048;
const TABLE_LINES: usize = 200;
const TABLE_VALUES: usize = 16;

/// Read routed experts or indexer top-k out of a server's response
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:
  batchloom topk decode response.json --layers 58 --k 8 --out experts.npy")]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Turn a saved SGLang or vLLM response into a table, JSON or a .npy file
    Decode(Decode),
}

#[derive(Debug, clap::Args)]
struct Decode {
    /// A JSON response, a list of them, or one per line; `-` is standard input
    file: PathBuf,
    /// Layers per token; SGLang's format does not carry it
    #[arg(long, value_name = "N")]
    layers: Option<NonZeroUsize>,
    /// Choices per layer; SGLang's format does not carry it
    #[arg(long, value_name = "N")]
    k: Option<NonZeroUsize>,
    /// What to decode [default: the one that the response has]
    #[arg(long, value_enum)]
    field: Option<Field>,
    /// Take only this one of several responses or choices, counting from 0
    #[arg(long, value_name = "N")]
    index: Option<usize>,
    /// Write the array [rows, layers, k] as a NumPy file
    #[arg(long, value_name = "FILE.npy")]
    out: Option<PathBuf>,
}

#[derive(Serialize)]
struct Decoded {
    field: &'static str,
    shape: [usize; 3],
    values: Vec<i32>,
}

pub(crate) fn run(args: Args, format: Format) -> Result<Verdict> {
    let Action::Decode(args) = args.action;
    output::check_files(&args.out, [&args.file])?;
    let text = input::read_text(&args.file, LIMIT_MIB)?;
    let (field, arrays) = decode_all(&args, &text)
        .with_context(|| format!("cannot decode {}", input::name(&args.file)))?;
    for rows in &arrays {
        if let Some(path) = &args.out {
            let file = wire::to_npy_file(rows, rows.dtype())?;
            output::write_file(path, |out| Ok(out.write_all(&file)?))?;
        }
        match format {
            Format::Json => {
                let (field, shape) = (field.name(), rows.shape());
                output::print_json(&Decoded { field, shape, values: rows.to_vec() })?;
            }
            Format::Table => print_rows(field, rows, args.out.as_deref())?,
        }
    }
    Ok(Verdict::Clean)
}

/// Decodes everything first, so that bad input prints and writes nothing.
fn decode_all(args: &Decode, text: &str) -> Result<(Field, Vec<Rows>)> {
    let outputs = response::parse(text)?;
    let count = outputs.len();
    let chosen = match args.index {
        Some(index) if index < count => index..index + 1,
        Some(index) => bail!("--index is {index}, but it holds only {count}, counted from 0"),
        None => 0..count,
    };
    ensure!(
        args.out.is_none() || chosen.len() == 1,
        "it holds {count} responses or choices; say with --index which one --out should get"
    );
    let field = args.field.map_or_else(|| response::only_field(&outputs[chosen.clone()]), Ok)?;
    let arrays = chosen.map(|index| {
        let rows = outputs[index].get(field).and_then(|encoded| {
            decode(args, encoded).with_context(|| format!("bad `{}`", field.name()))
        });
        if count > 1 { rows.with_context(|| format!("at index {index}")) } else { rows }
    });
    Ok((field, arrays.collect::<Result<_>>()?))
}

fn decode(args: &Decode, encoded: &Encoded) -> Result<Rows> {
    match (encoded.wire, args.layers, args.k) {
        (Wire::Raw, Some(layers), Some(k)) => {
            Ok(wire::decode_raw(&encoded.text, layers.get(), k.get())?)
        }
        (Wire::Raw, ..) => bail!("SGLang's format has no shape; give --layers and --k"),
        (Wire::Npy, layers, k) => {
            let rows = wire::decode_npy(&encoded.text)?;
            let shape = rows.shape();
            for (flag, given, found) in [("--layers", layers, shape[1]), ("--k", k, shape[2])] {
                if let Some(given) = given.filter(|given| given.get() != found) {
                    bail!("{flag} is {given}, but the array's shape is {shape:?}");
                }
            }
            Ok(rows)
        }
    }
}

fn print_rows(field: Field, rows: &Rows, saved: Option<&Path>) -> Result<()> {
    let [count, layers, k] = rows.shape();
    let title = format!("{}: [rows, layers, k] = {:?}", field.name(), rows.shape());
    if let Some(path) = saved {
        return output::print(format_args!("{title}, written to {}", path.display()));
    }
    output::print(title)?;
    if count == 0 {
        return Ok(());
    }
    let ranks: Vec<_> = (1..=k.min(TABLE_VALUES)).map(|rank| format!("#{rank}")).collect();
    let header =
        Vec::from_iter(["row", "layer"].into_iter().chain(ranks.iter().map(String::as_str)));
    let lines = (0..count * layers).take(TABLE_LINES).map(|line| {
        let (row, layer) = (line / layers, line % layers);
        let values = rows.get(row, layer).into_iter().flatten().take(TABLE_VALUES);
        let values = values.map(|value| value.to_string());
        [row.to_string(), layer.to_string()].into_iter().chain(values).collect()
    });
    output::print_table(&header, lines)?;
    if count * layers > TABLE_LINES || k > TABLE_VALUES {
        output::print(format_args!(
            "The table stops at {TABLE_LINES} lines of {TABLE_VALUES} values; --json and --out give all."
        ))?;
    }
    Ok(())
}
