//! Postgres's `avg` of exact numbers, digit for digit.

use bigdecimal::num_bigint::BigInt;
use bigdecimal::{BigDecimal, Signed, ToPrimitive, Zero};

/// Postgres gives a quotient at least this many digits, and at most so many decimals.
const MIN_DIGITS: i64 = 16;
const MAX_SCALE: i64 = 1_000;

pub fn average(sum: &BigDecimal, count: i64) -> BigDecimal {
    let ((sums_place, sums_digit), (counts_place, counts_digit)) =
        (leading(sum), leading(&count.into()));
    let place = sums_place - counts_place - i64::from(sums_digit <= counts_digit);
    let (digits, sums_scale) = sum.as_bigint_and_scale();
    let scale = (MIN_DIGITS - 4 * place).max(sums_scale).clamp(0, MAX_SCALE);
    let power = |exponent: i64| BigInt::from(10).pow(exponent.max(0) as u32);
    let (dividend, divisor) =
        (digits.abs() * power(scale - sums_scale), power(sums_scale - scale) * count);
    // Halves round away from zero.
    let quotient: BigInt = (dividend * 2 + &divisor) / (divisor * 2);
    BigDecimal::new(quotient * digits.signum(), scale)
}

/// The place and the value of its first digit in base 10,000, in which Postgres keeps numbers.
fn leading(number: &BigDecimal) -> (i64, i64) {
    if number.is_zero() {
        return (0, 0);
    }
    let (digits, scale) = number.as_bigint_and_scale();
    let place = (number.digits() as i64 - 1 - scale).div_euclid(4);
    let shifted = BigDecimal::new(digits.abs(), scale + 4 * place);
    (place, shifted.with_scale(0).to_i64().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_average_has_the_decimals_that_postgres_gives_it() {
        for (sum, count, expected) in [
            ("3", 2, "1.5000000000000000"),
            ("1", 1, "1.00000000000000000000"),
            ("0", 3, "0.00000000000000000000"),
            ("-2", 3, "-0.66666666666666666667"),
            ("100000", 3, "33333.333333333333"),
            ("0.00001", 3, "0.000003333333333333333333"),
            ("100000000000000000000001", 2, "50000000000000000000001"),
        ] {
            assert_eq!(average(&sum.parse().unwrap(), count).to_plain_string(), expected);
        }
    }
}
