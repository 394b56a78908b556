//! Writes results: tables or JSON lines to standard output, and files whole or not at all.

use std::{
    fmt::Display,
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use atomic_write_file::AtomicWriteFile;
use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;

/// The form of the results on standard output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Table,
    Json,
}

/// A reader that has closed the pipe has all it wanted, so that is no error.
fn unless_closed(written: io::Result<()>) -> io::Result<()> {
    written.or_else(
        |error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) },
    )
}

pub(crate) fn print(line: impl Display) -> Result<()> {
    unless_closed(writeln!(io::stdout().lock(), "{line}"))
        .context("cannot write to standard output")
}

pub(crate) fn print_json(value: &impl Serialize) -> Result<()> {
    print(serde_json::to_string(value)?)
}

/// Prints labels in the first column and right-aligned figures in the others.
pub(crate) fn print_table(
    header: &[&str],
    rows: impl IntoIterator<Item = Vec<String>>,
) -> Result<()> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    if !header.is_empty() {
        table.set_header(header);
    }
    for column in table.column_iter_mut().skip(1) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    print(table.trim_fmt())
}

/// `1234567` as `1,234,567`.
pub(crate) fn grouped(count: u64) -> String {
    match count {
        0..1000 => count.to_string(),
        _ => format!("{},{:03}", grouped(count / 1000), count % 1000),
    }
}

/// Says something on standard error, if anybody is still listening.
pub(crate) fn note(line: impl Display) {
    writeln!(io::stderr(), "{line}").ok();
}

/// Where the output for a path goes.
enum Target {
    StandardOutput,
    /// A pipe or a device, which must not be replaced.
    Stream,
    /// A regular file, old or new, with any links resolved.
    File(PathBuf),
}

impl Target {
    fn of(path: &Path) -> Self {
        if path == "-" || path == "/dev/stdout" {
            Self::StandardOutput
        } else if fs::metadata(path).is_ok_and(|it| !it.is_file() && !it.is_dir()) {
            Self::Stream
        } else {
            let resolved = fs::canonicalize(path).or_else(|_| {
                std::path::absolute(
                    fs::read_link(path).map_or(path.into(), |to| path.with_file_name("").join(to)),
                )
            });
            Self::File(resolved.unwrap_or_else(|_| path.into()))
        }
    }
}

/// Whether a second write to `path` replaces the first.
pub(crate) fn is_file(path: &Path) -> bool {
    matches!(Target::of(path), Target::File(_))
}

/// Refuses, before any work is done, outputs that cannot be written or would replace another file
/// of the same command.
pub(crate) fn check_files<'a>(
    outputs: impl IntoIterator<Item = &'a PathBuf>,
    inputs: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<()> {
    let mut taken: Vec<_> = inputs.into_iter().filter_map(|it| fs::canonicalize(it).ok()).collect();
    for path in outputs {
        let Target::File(file) = Target::of(path) else { continue };
        let name = path.display();
        ensure!(!taken.contains(&file), "cannot write {name}: it is an input, or another output");
        ensure!(!file.is_dir(), "cannot write {name}: it is a folder");
        AtomicWriteFile::open(&file)
            .and_then(AtomicWriteFile::discard)
            .with_context(|| format!("cannot write {name}"))?;
        taken.push(file);
    }
    Ok(())
}

/// Replaces `path` with what `write` produces, or leaves it as it was. `-` is standard output.
pub(crate) fn write_file(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let attempt = || -> Result<()> {
        // The contents come first, so that an interrupt has little time to leave a temporary file.
        let mut bytes = Vec::new();
        write(&mut bytes)?;
        Ok(unless_closed(match Target::of(path) {
            Target::StandardOutput => io::stdout().write_all(&bytes),
            Target::Stream => fs::write(path, bytes),
            Target::File(path) => AtomicWriteFile::open(path).and_then(|mut file| {
                file.write_all(&bytes)?;
                file.commit()
            }),
        })?)
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}
