//! Reads one named array of numbers from a `.pt`, `.npz` or JSON file.

use std::{fmt, fs::File, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use pytorch_reader::{DType, PytorchReader};
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::input;

const MAX_JSON_MIB: u64 = 256;
/// Room for 4,000 passes of DeepSeek-V3.
const MAX_VALUES: usize = 1 << 26;
const MAX_DIMENSIONS: usize = 3;

/// Numbers in row-major order. There are as many as the shape says, and at least one.
pub(super) struct Array {
    pub(super) shape: Vec<usize>,
    pub(super) values: Box<dyn Iterator<Item = f64>>,
}

pub(super) fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// The array under `key`. A `.pt` or `.npz` name selects that format; anything else is JSON.
pub(super) fn read(path: &Path, key: &str) -> Result<Array> {
    let array = if has_extension(path, "pt") {
        from_torch(path, key)
    } else if has_extension(path, "npz") {
        from_npz(path, key)
    } else {
        from_json(&input::read_text(path, MAX_JSON_MIB)?, key)
    };
    array.with_context(|| format!("cannot read `{key}` from {}", input::name(path)))
}

fn checked_len(shape: &[usize]) -> Result<usize> {
    match shape.iter().try_fold(1usize, |len, &extent| len.checked_mul(extent)) {
        Some(0) => bail!("it is empty"),
        Some(len @ ..=MAX_VALUES) => Ok(len),
        _ => bail!("its shape {shape:?} is over the limit of {MAX_VALUES} values"),
    }
}

fn from_torch(path: &Path, key: &str) -> Result<Array> {
    /// Dumps are large, so values are converted as they are used.
    fn decode<const N: usize>(
        bytes: Vec<u8>,
        convert: impl Fn([u8; N]) -> f64 + 'static,
    ) -> Box<dyn Iterator<Item = f64>> {
        Box::new((0..bytes.len() / N).map(move |nth| convert(bytes.as_chunks().0[nth])))
    }

    let reader = PytorchReader::new(path).map_err(|error| anyhow!("{error}"))?;
    let Some(tensor) = reader.get(key) else {
        bail!("no tensor has that name; SGLang writes counts in recorder mode stat or stat_approx");
    };
    checked_len(tensor.shape())?;
    let bytes = tensor.read()?;
    let values = match tensor.dtype() {
        DType::I32 => decode(bytes, |value| i32::from_ne_bytes(value).into()),
        DType::I64 => decode(bytes, |value| i64::from_ne_bytes(value) as f64),
        DType::F32 => decode(bytes, |value| f32::from_ne_bytes(value).into()),
        DType::F64 => decode(bytes, f64::from_ne_bytes),
        other => bail!("its type is {other:?}, but int32, int64, float32 or float64 is needed"),
    };
    Ok(Array { shape: tensor.shape().to_vec(), values })
}

fn from_npz(path: &Path, key: &str) -> Result<Array> {
    let mut archive = zip::ZipArchive::new(File::open(path)?)?;
    let file = npyz::NpyFile::new(archive.by_name(&format!("{key}.npy"))?)?;
    let shape: Vec<_> = file.shape().iter().map(|&extent| extent as usize).collect();
    checked_len(&shape)?;
    ensure!(file.order() == npyz::Order::C, "it is in Fortran order, but C order is needed");
    let dtype = file.dtype().descr();
    let values: Result<Vec<f64>, _> =
        match file.try_data::<i64>().map_err(|file| file.data::<i32>()) {
            Ok(wide) => wide.map(|value| value.map(|value| value as f64)).collect(),
            Err(Ok(narrow)) => narrow.map(|value| value.map(f64::from)).collect(),
            Err(Err(_)) => bail!("its type is {dtype}, but int32 or int64 is needed"),
        };
    Ok(Array { shape, values: Box::new(values?.into_iter()) })
}

fn from_json(text: &str, key: &str) -> Result<Array> {
    let (mut flat, mut json) = (Flat::default(), serde_json::Deserializer::from_str(text));
    let parsed = json.deserialize_any(Document { key, flat: &mut flat }).and_then(|()| json.end());
    if let Err(error) = parsed {
        // Python writes these two words, which are not JSON.
        let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
        let rest = line.get(error.column().saturating_sub(1)..).unwrap_or_default();
        let place =
            if flat.index.is_empty() { String::new() } else { format!("at {:?}: ", flat.index) };
        match ["NaN", "Infinity"].into_iter().find(|word| rest.starts_with(word)) {
            Some(word) => bail!("{place}{word} is not finite"),
            None => bail!("{place}{error}"),
        }
    }
    let shape: Vec<_> = flat.extents.into_iter().flatten().collect();
    checked_len(&shape)?;
    Ok(Array { shape, values: Box::new(flat.values.into_iter()) })
}

/// An object that has the array under `key`, or the bare array.
struct Document<'a> {
    key: &'a str,
    flat: &'a mut Flat,
}

impl<'de> Visitor<'de> for Document<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, rows: A) -> Result<(), A::Error> {
        self.flat.visit_seq(rows)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let mut found = false;
        while let Some(key) = map.next_key::<String>()? {
            if key != self.key {
                map.next_value::<IgnoredAny>()?;
            } else if std::mem::replace(&mut found, true) {
                return Err(de::Error::custom("the key appears twice"));
            } else {
                map.next_value_seed(&mut *self.flat)?;
            }
        }
        if found { Ok(()) } else { Err(de::Error::custom("the key is missing")) }
    }
}

/// Flattens nested lists, which must be rectangular.
#[derive(Default)]
struct Flat {
    values: Vec<f64>,
    /// Per dimension, the length of its first list once that has ended.
    extents: Vec<Option<usize>>,
    /// Where the parser is. An error leaves it pointing at the cause.
    index: Vec<usize>,
}

impl<'de> DeserializeSeed<'de> for &mut Flat {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Flat {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number or a list")
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        self.visit_f64(value as f64)
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        self.visit_f64(value as f64)
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<(), E> {
        if self.index.len() != self.extents.len() {
            return Err(E::custom("ragged rows: a number stands where others have a list"));
        }
        if self.values.len() == MAX_VALUES {
            return Err(E::custom(format!("it is over the limit of {MAX_VALUES} values")));
        }
        self.values.push(value);
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let depth = self.index.len();
        if depth == self.extents.len() {
            if !self.values.is_empty() {
                return Err(de::Error::custom(
                    "ragged rows: a list stands where others have a number",
                ));
            }
            if depth == MAX_DIMENSIONS {
                return Err(de::Error::custom(format!("it has over {MAX_DIMENSIONS} dimensions")));
            }
            self.extents.push(None);
        }
        self.index.push(0);
        while items.next_element_seed(&mut *self)?.is_some() {
            self.index[depth] += 1;
        }
        let len = self.index[depth];
        self.index.pop();
        match *self.extents[depth].get_or_insert(len) {
            first if first == len => Ok(()),
            first => Err(de::Error::custom(format!(
                "ragged rows: this one has {len} entries, but the first has {first}"
            ))),
        }
    }
}
