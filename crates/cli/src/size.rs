//! Sizes on the command line, where `K` and `M` are powers of two.

use batchloom_pool_alloc::PageSize;

const UNITS: [(char, u64); 2] = [('M', 1 << 20), ('K', 1 << 10)];

/// Reads a size such as `512`, `256K` or `4M`.
pub(crate) fn parse(text: &str) -> Result<u64, String> {
    let upper = text.trim().to_ascii_uppercase();
    let (digits, unit) = UNITS
        .into_iter()
        .find_map(|(suffix, unit)| Some((upper.strip_suffix(suffix)?, unit)))
        .unwrap_or((&upper, 1));
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err("expected a whole number with an optional K or M, such as 256K".into());
    }
    let size = digits.parse::<u64>().ok().and_then(|count| count.checked_mul(unit));
    size.ok_or_else(|| "this size overflows 64 bits".into())
}

pub(crate) fn parse_u32(text: &str) -> Result<u32, String> {
    u32::try_from(parse(text)?).map_err(|_| format!("the largest value is {}", u32::MAX))
}

pub(crate) fn parse_page_size(text: &str) -> Result<PageSize, String> {
    PageSize::new(parse_u32(text)?).ok_or_else(|| "the smallest value is 1".into())
}

/// The shortest spelling that [`parse`] reads as `size`.
pub(crate) fn show(size: u64) -> String {
    match UNITS.into_iter().find(|&(_, unit)| size >= unit && size.is_multiple_of(unit)) {
        Some((suffix, unit)) => format!("{}{suffix}", size / unit),
        None => size.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suffixes_are_powers_of_two() {
        for (text, size) in [("0", 0), ("1000", 1000), ("256K", 1 << 18), ("4M", 1 << 22)] {
            assert_eq!(parse(text), Ok(size));
            assert_eq!(parse(&text.to_lowercase()), Ok(size));
            assert_eq!(show(size), text);
        }
    }

    #[test]
    fn malformed_and_overflowing_sizes_are_refused() {
        for text in ["", "M", "-1", "1.5M", "4MK", "4G", "17592186044416M", "18446744073709551616"]
        {
            assert!(parse(text).is_err(), "{text}");
        }
        assert!(parse_u32("4096M").is_err());
        assert!(parse_page_size("0").is_err());
    }
}
