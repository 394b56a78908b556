//! The text in which servers return rows.
//!
//! *Raw* is SGLang's: base64 of little-endian `i32` values, without a shape. *Npy* is vLLM's:
//! base64 of a NumPy `.npy` file.

use base64::{Engine, engine};
use thiserror::Error;

use crate::{Dtype, Rows, buffer};

const MAGIC: &[u8] = b"\x93NUMPY";
/// The magic, two version bytes and the header's length.
const PREAMBLE_BYTES: usize = 10;

/// Rows cannot be encoded or decoded.
#[derive(Debug, Clone, PartialEq, Eq, Error)]
#[allow(missing_docs, reason = "each message describes its variant")]
pub enum WireError {
    #[error("invalid base64: {0}")]
    Base64(String),
    #[error("{0} bytes are not a whole number of 4-byte values")]
    PartialValue(usize),
    #[error("{values} values are not a whole number of rows of {layers} layers by k = {k}")]
    PartialRow { values: usize, layers: usize, k: usize },
    #[error("the layer count and k must be above zero")]
    EmptyRow,
    #[error("the data does not start like a .npy file")]
    NotNpy,
    #[error(".npy version {0}.{1} is not supported, only 1.0")]
    NpyVersion(u8, u8),
    #[error("the .npy header is cut short")]
    NpyTruncated,
    #[error("the .npy header has no valid `{0}`")]
    NpyHeader(&'static str),
    #[error("the .npy type {0:?} is not uint8, or little-endian uint16 or int32")]
    NpyDtype(String),
    #[error("the .npy array is in Fortran order, not row-major")]
    NpyFortranOrder,
    #[error("the .npy array has {0} dimensions, not the 3 of [rows, layers, k]")]
    NpyDimensions(usize),
    #[error("{bytes} bytes of data do not match the shape {shape:?}")]
    ShapeMismatch { shape: [usize; 3], bytes: usize },
    #[error("{value} does not fit in {dtype:?}")]
    DoesNotFit { value: i32, dtype: Dtype },
}

fn base64() -> impl Engine {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    return engine::Simd::standard(engine::general_purpose::PAD);
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    return engine::general_purpose::STANDARD;
}

fn room_for_base64(bytes: usize) -> String {
    // No bytes are always valid text.
    String::from_utf8(buffer::with_capacity(bytes.div_ceil(3) * 4)).unwrap_or_default()
}

fn decode_base64(text: &str) -> Result<Vec<u8>, WireError> {
    base64().decode(text).map_err(|error| WireError::Base64(error.to_string()))
}

/// The text of SGLang's `meta_info.routed_experts` or `meta_info.indexer_topk`.
pub fn encode_raw(rows: &Rows) -> String {
    let engine = base64();
    let mut text = room_for_base64(rows.len() * 4);
    let mut bytes = Vec::new();
    // Every chunk but the last is a multiple of three bytes, so only the last is padded.
    rows.widened(|values| {
        bytes.clear();
        bytes.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        text.push_str(&engine.encode(&bytes));
    });
    text
}

/// Reads SGLang's text, which does not carry `layers` and `k`.
pub fn decode_raw(text: &str, layers: usize, k: usize) -> Result<Rows, WireError> {
    if layers == 0 || k == 0 {
        return Err(WireError::EmptyRow);
    }
    let bytes = decode_base64(text)?;
    if !bytes.len().is_multiple_of(4) {
        return Err(WireError::PartialValue(bytes.len()));
    }
    let values = bytes.len() / 4;
    match layers.checked_mul(k).filter(|&row| values.is_multiple_of(row)) {
        Some(row) => Rows::from_bytes([values / row, layers, k], Dtype::I32, bytes),
        None => Err(WireError::PartialRow { values, layers, k }),
    }
}

/// The text of a vLLM choice's `routed_experts`. [`Rows::dtype`] always fits.
pub fn encode_npy(rows: &Rows, dtype: Dtype) -> Result<String, WireError> {
    let (engine, file) = (base64(), to_npy_file(rows, dtype)?);
    let mut text = room_for_base64(file.len());
    file.chunks(3 << 12).for_each(|bytes| text.push_str(&engine.encode(bytes)));
    Ok(text)
}

/// Reads vLLM's text.
pub fn decode_npy(text: &str) -> Result<Rows, WireError> {
    from_npy_file(decode_base64(text)?)
}

fn descr(dtype: Dtype) -> &'static str {
    match dtype {
        Dtype::U8 => "|u1",
        Dtype::U16 => "<u2",
        Dtype::I32 => "<i4",
    }
}

/// The bytes that `numpy.save` writes for these rows. A value outside `dtype` is an error.
pub fn to_npy_file(rows: &Rows, dtype: Dtype) -> Result<Vec<u8>, WireError> {
    let ([count, layers, k], descr) = (rows.shape(), descr(dtype));
    let header = format!(
        "{{'descr': '{descr}', 'fortran_order': False, 'shape': ({count}, {layers}, {k}), }}"
    );
    let data_start = (PREAMBLE_BYTES + header.len() + 1).next_multiple_of(64);
    let mut file = buffer::with_capacity(data_start + rows.len() * dtype.bytes());
    file.extend(MAGIC);
    file.extend([1, 0]);
    file.extend(((data_start - PREAMBLE_BYTES) as u16).to_le_bytes());
    file.extend(header.bytes());
    file.resize(data_start - 1, b' ');
    file.push(b'\n');

    let spare_bits = (u64::MAX << (8 * dtype.bytes())) as i32;
    let mut misfit = None;
    rows.widened(|values| {
        if values.iter().fold(0, |bits, value| bits | value) & spare_bits != 0 {
            misfit = misfit.or(values.iter().copied().find(|value| value & spare_bits != 0));
        }
        match dtype {
            Dtype::U8 => file.extend(values.iter().map(|&value| value as u8)),
            Dtype::U16 => {
                file.extend(values.iter().flat_map(|&value| (value as u16).to_le_bytes()))
            }
            Dtype::I32 => file.extend(values.iter().flat_map(|value| value.to_le_bytes())),
        }
    });
    misfit.map_or(Ok(file), |value| Err(WireError::DoesNotFit { value, dtype }))
}

/// Reads a `.npy` file of three dimensions.
pub fn from_npy_file(mut file: Vec<u8>) -> Result<Rows, WireError> {
    let rest = file.strip_prefix(MAGIC).ok_or(WireError::NotNpy)?;
    let (&[major, minor, low, high], rest) =
        rest.split_first_chunk().ok_or(WireError::NpyTruncated)?;
    if (major, minor) != (1, 0) {
        return Err(WireError::NpyVersion(major, minor));
    }
    let header_bytes = usize::from(u16::from_le_bytes([low, high]));
    let header = rest.get(..header_bytes).ok_or(WireError::NpyTruncated)?;
    let (shape, dtype) = parse_header(&String::from_utf8_lossy(header))?;
    file.drain(..PREAMBLE_BYTES + header_bytes);
    Rows::from_bytes(shape, dtype, file)
}

/// The header is a Python dictionary of three known keys, in any order and spacing.
fn parse_header(header: &str) -> Result<([usize; 3], Dtype), WireError> {
    let header = header.replace(char::is_whitespace, "").replace('"', "'");
    let field = |key: &'static str, open: &str, close: &[char]| {
        let value = header.split_once(&format!("'{key}':{open}"));
        let value = value.and_then(|(_, rest)| rest.split_once(close));
        value.map(|(value, _)| value).ok_or(WireError::NpyHeader(key))
    };
    let name = field("descr", "'", &['\''])?;
    let dtype = [Dtype::U8, Dtype::U16, Dtype::I32].into_iter().find(|&dtype| descr(dtype) == name);
    let dtype = dtype.ok_or_else(|| WireError::NpyDtype(name.to_owned()))?;
    match field("fortran_order", "", &[',', '}'])? {
        "False" => {}
        "True" => return Err(WireError::NpyFortranOrder),
        _ => return Err(WireError::NpyHeader("fortran_order")),
    }
    let sizes = field("shape", "(", &[')'])?.split_terminator(',').map(str::parse);
    let sizes: Vec<usize> =
        sizes.collect::<Result<_, _>>().map_err(|_| WireError::NpyHeader("shape"))?;
    let shape = sizes[..].try_into().map_err(|_| WireError::NpyDimensions(sizes.len()))?;
    Ok((shape, dtype))
}
