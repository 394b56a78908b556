use batchloom_capturer::{
    Config, Dtype, Layout, Rows,
    wire::{self, WireError},
};
use proptest::{collection::vec, prelude::*};
use serde_json::{Value, from_value};

use crate::{create, run, small};

#[test]
fn golden_vectors_match_byte_for_byte_in_both_directions() {
    let lines: Vec<_> = include_str!("capture_wire.jsonl").lines().collect();
    assert_eq!(lines.len(), 11);
    for line in lines {
        let mut case: Value = serde_json::from_str(line).unwrap();
        let shape: [usize; 3] = from_value(case["shape"].take()).unwrap();
        let values: Vec<i32> = from_value(case["values"].take()).unwrap();
        let (rows, text) =
            (Rows::from_values(shape, &values).unwrap(), case["base64"].as_str().unwrap());
        let dtype = match case["dtype"].as_str().unwrap() {
            "uint8" => Dtype::U8,
            "uint16" => Dtype::U16,
            _ => Dtype::I32,
        };
        let (encoded, decoded) = if case["format"] == "raw" {
            (wire::encode_raw(&rows), wire::decode_raw(text, shape[1], shape[2]).unwrap())
        } else {
            (wire::encode_npy(&rows, dtype).unwrap(), wire::decode_npy(text).unwrap())
        };
        assert_eq!(encoded, text, "{}", case["name"]);
        assert_eq!((decoded.shape(), decoded.dtype(), decoded.to_vec()), (shape, dtype, values));
    }
}

#[test]
fn each_bad_raw_input_has_its_own_error() {
    assert!(matches!(wire::decode_raw("AQA*AA==", 1, 1), Err(WireError::Base64(_))));
    assert_eq!(wire::decode_raw("AQID", 1, 1), Err(WireError::PartialValue(3)));
    for (layers, k) in [(1, 2), (usize::MAX, 2)] {
        let error = WireError::PartialRow { values: 1, layers, k };
        assert_eq!(wire::decode_raw("AQAAAA==", layers, k), Err(error));
    }
    assert_eq!(wire::decode_raw("", 0, 1), Err(WireError::EmptyRow));
}

fn npy(header: &str) -> Vec<u8> {
    [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header.as_bytes(), &[1, 2]].concat()
}

#[test]
fn each_bad_npy_input_has_its_own_error() {
    let header = "{'descr': '|u1', 'fortran_order': False, 'shape': (1, 1, 2), }";
    let with = |old, new| npy(&header.replace(old, new));
    for (file, error) in [
        (b"PK".to_vec(), WireError::NotNpy),
        (b"\x93NUMPY\x02\x00\0\0".to_vec(), WireError::NpyVersion(2, 0)),
        (npy(header)[..20].to_vec(), WireError::NpyTruncated),
        (with("descr", "type"), WireError::NpyHeader("descr")),
        (with("|u1", ">u2"), WireError::NpyDtype(">u2".into())),
        (with("False", "True"), WireError::NpyFortranOrder),
        (with("(1, ", "(-1, "), WireError::NpyHeader("shape")),
        (with("(1, ", "("), WireError::NpyDimensions(2)),
        (with("2)", "0)"), WireError::EmptyRow),
        (with("2)", "1)"), WireError::ShapeMismatch { shape: [1, 1, 1], bytes: 2 }),
        (
            with("(1", "(18446744073709551615"),
            WireError::ShapeMismatch { shape: [usize::MAX, 1, 2], bytes: 2 },
        ),
    ] {
        assert_eq!(wire::from_npy_file(file), Err(error));
    }
    let reordered = npy(r#"{"shape":(1,1,2,),"descr":"|u1","fortran_order":False}"#);
    assert_eq!(wire::from_npy_file(reordered).unwrap().to_vec(), [1, 2]);
}

#[test]
fn unsigned_types_refuse_minus_one_and_overflow() {
    for (value, dtype) in
        [(-1, Dtype::U8), (256, Dtype::U8), (-1, Dtype::U16), (65_536, Dtype::U16)]
    {
        let rows = Rows::from_values([1, 1, 2], &[0, value]).unwrap();
        assert_eq!(wire::encode_npy(&rows, dtype), Err(WireError::DoesNotFit { value, dtype }));
    }
}

#[test]
fn narrow_indexer_rows_export_minus_one() {
    let mut capturer = create(Config { layout: Layout::indexer(1, 1, 255).unwrap(), ..small() });
    run(&mut capturer, 4..6, &[-1, 254]);
    let rows = capturer.read(&[1u32], 0, 3).unwrap();
    let text = wire::encode_npy(&rows, rows.dtype()).unwrap();
    assert_eq!(wire::decode_npy(&text).unwrap().to_vec(), [-1, 254]);
}

proptest! {
    #[test]
    fn both_formats_round_trip(count in 0..1500usize, k in 1..4usize, seed: i32) {
        let values: Vec<_> = (0..count * 2 * k).map(|at| seed.wrapping_mul(at as i32 + 1)).collect();
        let rows = Rows::from_values([count, 2, k], &values).unwrap();
        prop_assert_eq!(&wire::decode_raw(&wire::encode_raw(&rows), 2, k)?.to_vec(), &values);
        prop_assert_eq!(wire::decode_npy(&wire::encode_npy(&rows, Dtype::I32)?)?.to_vec(), values);
    }

    #[test]
    fn a_damaged_npy_file_is_refused_or_has_its_stated_shape(damage in vec((0..80usize, any::<u8>()), 1..4)) {
        let mut file = wire::to_npy_file(&Rows::from_values([2, 1, 2], &[1, 2, 3, 4])?, Dtype::U8)?;
        damage.into_iter().for_each(|(at, byte)| file[at] = byte);
        if let Ok(rows) = wire::from_npy_file(file) {
            prop_assert_eq!(rows.to_vec().len(), rows.shape().iter().product::<usize>());
        }
    }
}
