//! How many zeros the numbers in a text stand for. Postgres prints them all.

/// Postgres refuses a larger one, unless the digits before it are about as long as the result.
const MAX_EXPONENT: usize = 200_000;

/// The sum of their exponents, without signs.
pub fn exponents(text: impl Iterator<Item = u8>) -> usize {
    let (mut sum, mut previous, mut exponent) = (0, b' ', None::<usize>);
    for byte in text.chain([b',']) {
        exponent = match (exponent, byte) {
            (None, b'e' | b'E') if matches!(previous, b'0'..=b'9' | b'.') => Some(0),
            (None, _) => None,
            (Some(value), b'0'..=b'9') => {
                Some(value.saturating_mul(10).saturating_add(usize::from(byte - b'0')))
            }
            // Postgres takes white space before the digits, and from version 16 underscores among them.
            (Some(0), b'+' | b'-' | b' ' | b'\t'..=b'\r') | (Some(_), b'_') => exponent,
            (Some(value), _) => {
                if value <= MAX_EXPONENT && !byte.is_ascii_alphabetic() {
                    sum += value;
                }
                None
            }
        };
        previous = byte;
    }
    sum
}
