//! Kubernetes quantities.

/// A quantity in thousandths, rounded up as Kubernetes does. Nothing for a negative or unreadable one.
pub fn milli(text: &str) -> Option<u64> {
    let text = text.trim().trim_start_matches('+');
    let (number, suffix) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let step = |letters: &str, letter: &str| {
        letters.find(letter).filter(|_| letter.len() == 1).map(|at| at as i32)
    };
    let (binary, decimal) = match suffix {
        "" => (0, 0),
        _ if let Some(at) = suffix.strip_suffix('i').and_then(|letter| step("KMGTPE", letter)) => {
            (10 * (at + 1), 0)
        }
        _ if let Some(at) = step("num.kMGTPE", suffix).filter(|_| suffix != ".") => (0, 3 * at - 9),
        _ => (0, suffix.strip_prefix(['e', 'E'])?.parse::<i8>().ok()?.into()),
    };
    let exponent = decimal + 3 - i32::try_from(fraction.len()).ok()?;
    let (value, scale) =
        (digits.checked_mul(1 << binary)?, 10_u128.checked_pow(exponent.unsigned_abs())?);
    if exponent < 0 { value.div_ceil(scale) } else { value.checked_mul(scale)? }.try_into().ok()
}

/// Thousandths as Kubernetes prints them.
pub fn format(milli: u64) -> String {
    if milli.is_multiple_of(1000) { (milli / 1000).to_string() } else { format!("{milli}m") }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::seeded;

    #[test]
    fn reads_every_notation() {
        let cases = [
            ("0.5", 500),
            ("500m", 500),
            (".25", 250),
            ("3", 3000),
            ("1k", 1_000_000),
            ("1.5Ki", 1_536_000),
            ("5e-1", 500),
            ("1u", 1),
        ];
        for (text, expected) in cases {
            assert_eq!(milli(text), Some(expected), "{text}");
        }
        for text in ["", "-1", "1.2.3", "1 Gi", "1GB", "9Ei", "e3"] {
            assert_eq!(milli(text), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn notations_agree(value in 0..1_u64 << 40) {
            let spellings = [format!("{value}m"), format!("{}.{:03}", value / 1000, value % 1000), format!("{value}e-3")];
            prop_assert_eq!(spellings.map(|text| milli(&text)), [Some(value); 3]);
        }
    }
}
