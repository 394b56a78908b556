//! The quantisation of recurrent states for the checkpoint pool.
//!
//! A worker applies it to each layer, head and key channel, over the value axis. Convolution state
//! is copied as it is.

/// The scale for one channel's `values`. Round it to the state's number type before using it.
pub fn scale(values: &[f32]) -> f32 {
    values.iter().fold(1e-8, |largest: f32, value| largest.max(value.abs())) / 127.0
}

/// The nearest multiple of `scale`, from -127 to 127. Ties go to the even one.
pub fn quantise(value: f32, scale: f32) -> i8 {
    (value / scale).round_ties_even().clamp(-127.0, 127.0) as i8
}

/// The value that [`quantise`] stood for.
pub fn dequantise(quantised: i8, scale: f32) -> f32 {
    f32::from(quantised) * scale
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    #[test]
    fn known_values() {
        assert_eq!(scale(&[1.0, -254.0]), 2.0);
        assert_eq!([1.0, 3.0, -254.0, 300.0].map(|value| quantise(value, 2.0)), [0, 2, -127, 127]);
        assert_eq!(dequantise(quantise(0.0, scale(&[0.0])), scale(&[0.0])), 0.0);
    }

    proptest! {
        #[test]
        fn the_error_is_at_most_half_a_step(values in vec(-1e4f32..1e4, 1..32)) {
            let scale = scale(&values);
            for value in values {
                prop_assert!((dequantise(quantise(value, scale), scale) - value).abs() <= scale * 0.501);
            }
        }
    }
}
