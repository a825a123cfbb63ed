//! Dates, times and intervals, in UTC. Postgres's years go far beyond those of date libraries, but
//! comparing needs no calendar.

use super::Fault;
use crate::filter::kind::Kind;
use jiff::SignedDuration;
use jiff::civil::Date;

const SECOND: i64 = 1_000_000;
const DAY: i64 = 86_400 * SECOND;
/// `timetz` sorts by its time in UTC and then by its zone, which is kept in the bits below.
const ZONE_BITS: u32 = 20;
const ZONE_BIAS: i128 = 1 << (ZONE_BITS - 1);

/// A date is its midnight.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Moment {
    /// 1 BC is 0. The infinities are the extremes.
    year: i32,
    month: i8,
    day: i8,
    micros: i64,
}

impl Moment {
    /// In UTC. `None` outside the years that ISO 8601 writes with four digits.
    pub fn iso(self) -> Option<String> {
        let year = i16::try_from(self.year).ok().filter(|year| *year > 0)?;
        let midnight = Date::new(year, self.month, self.day).ok()?.at(0, 0, 0, 0);
        Some(format!("{}Z", midnight.checked_add(SignedDuration::from_micros(self.micros)).ok()?))
    }

    /// Takes ISO 8601, which is what Postgres prints, and no other of the forms that it reads.
    pub fn parse(text: &str, kind: &Kind) -> Result<Moment, Fault> {
        let infinite = |year| Ok(Moment { year, month: 0, day: 0, micros: 0 });
        let (text, is_bc) = match text {
            "infinity" => return infinite(i32::MAX),
            "-infinity" => return infinite(i32::MIN),
            _ => text.strip_suffix(" BC").map_or((text, false), |text| (text, true)),
        };
        let (date, time) = text.split_once(['T', ' ']).unwrap_or((text, "00:00"));
        let mut parts = date.splitn(3, '-');
        let mut part =
            |least| digits(parts.next().filter(|part| part.len() >= least).ok_or(Fault)?);
        let (year, month, day) = (part(4)? as i32, part(2)?, part(2)?);
        let (micros, zone) = clock(time)?;
        let is_valid = year > 0 && month <= 12 && day <= 31 && micros < DAY;
        let year = if is_bc { 1 - year } else { year };
        // The calendar repeats every 400 years.
        let shift = year - year.rem_euclid(400);
        let date =
            Date::new((year - shift) as i16, month as i8, day as i8).ok().filter(|_| is_valid);
        let micros = match kind {
            Kind::Date => 0,
            Kind::Timestamptz => micros - zone * SECOND,
            _ => micros,
        };
        let days = SignedDuration::from_hours(24 * micros.div_euclid(DAY));
        let date = date.and_then(|date| date.checked_add(days).ok()).ok_or(Fault)?;
        let (year, micros) = (i32::from(date.year()) + shift, micros.rem_euclid(DAY));
        Ok(Moment { year, month: date.month(), day: date.day(), micros })
    }

    pub fn date(self) -> Moment {
        Moment { micros: 0, ..self }
    }

    pub fn time(self) -> Option<i128> {
        self.is_finite().then_some(self.micros.into())
    }

    pub fn text(self, kind: &Kind) -> String {
        let Moment { year, month, day, micros } = self;
        if !self.is_finite() {
            return if year > 0 { "infinity" } else { "-infinity" }.into();
        }
        let (year, era) = if year > 0 { (year, "") } else { (1 - year, " BC") };
        let time = match kind {
            Kind::Date => String::new(),
            Kind::Timestamp => format!(" {}", clock_text(micros.into())),
            _ => format!(" {}+00", clock_text(micros.into())),
        };
        format!("{year:04}-{month:02}-{day:02}{time}{era}")
    }

    /// `None` near the ends of that type's range, which a date can lie beyond.
    pub fn timestamptz(self) -> Option<String> {
        (1..=9999).contains(&self.year).then(|| self.text(&Kind::Timestamptz))
    }

    fn is_finite(self) -> bool {
        self.month != 0
    }
}

pub fn time_of_day(text: &str, kind: &Kind) -> Result<i128, Fault> {
    match clock(text)? {
        (micros, _) if micros > DAY => Err(Fault),
        (micros, zone) if *kind == Kind::Timetz => Ok(with_zone(micros.into(), zone)),
        (micros, _) => Ok(micros.into()),
    }
}

/// `zone` is in seconds east.
pub fn with_zone(micros: i128, zone: i64) -> i128 {
    ((micros - i128::from(zone * SECOND)) << ZONE_BITS) + ZONE_BIAS - i128::from(zone)
}

pub fn without_zone(zoned: i128) -> i128 {
    let zone = ZONE_BIAS - zoned.rem_euclid(1 << ZONE_BITS);
    (zoned >> ZONE_BITS) + zone * i128::from(SECOND)
}

pub fn clock_text(micros: i128) -> String {
    let (seconds, fraction) = (micros / i128::from(SECOND), micros % i128::from(SECOND));
    let fraction = format!(".{fraction:06}");
    let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
    format!("{:02}:{:02}:{:02}{fraction}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

/// Reads `1 year -2 mons +3 days 04:05:06.7`. In comparisons a month has 30 days.
pub fn interval(text: &str) -> Result<i128, Fault> {
    let (mut words, mut total) = (text.split(' '), 0);
    while let Some(word) = words.next() {
        let (sign, magnitude) =
            word.strip_prefix('-').map_or((1, word.trim_start_matches('+')), |rest| (-1, rest));
        let days = match magnitude {
            "infinity" => return Ok(sign * i128::MAX),
            _ if magnitude.contains(':') => {
                let (hours, rest) = magnitude.split_once(':').ok_or(Fault)?;
                let hours = i128::from(hours.parse::<u64>().map_err(|_| Fault)?);
                total += sign
                    * (hours * i128::from(DAY / 24) + i128::from(clock(&format!("00:{rest}"))?.0));
                continue;
            }
            _ => match words.next().map(|unit| unit.trim_end_matches('s')) {
                Some("year") => 360,
                Some("mon") => 30,
                Some("day") => 1,
                _ => return Err(Fault),
            },
        };
        total += sign
            * days
            * i128::from(DAY)
            * i128::from(magnitude.parse::<u32>().map_err(|_| Fault)?);
    }
    Ok(total)
}

/// `HH:MM[:SS[.ffffff]][Z|±HH[:MM[:SS]]]` as microseconds, and the zone in seconds east.
fn clock(text: &str) -> Result<(i64, i64), Fault> {
    let (time, zone) = text.split_at(text.find(['Z', '+', '-']).unwrap_or(text.len()));
    let (whole, fraction) = time.split_once('.').unwrap_or((time, "0"));
    if fraction.len() > 6 || whole.len() < if whole == time { 5 } else { 8 } {
        return Err(Fault);
    }
    let micros =
        seconds(whole)? * SECOND + digits(fraction)? * 10_i64.pow(6 - fraction.len() as u32);
    match zone.split_at_checked(1) {
        None | Some(("Z", "")) => Ok((micros, 0)),
        Some(("+", east)) => Ok((micros, seconds(east)?)),
        Some(("-", west)) => Ok((micros, -seconds(west)?)),
        Some(_) => Err(Fault),
    }
}

fn seconds(text: &str) -> Result<i64, Fault> {
    let parts = text.splitn(3, ':').zip([3600, 60, 1]).map(|(part, unit)| match digits(part) {
        Ok(count @ 0..60) if part.len() == 2 => Ok(count * unit),
        _ => Err(Fault),
    });
    parts.sum()
}

fn digits(text: &str) -> Result<i64, Fault> {
    let is_plain = text.len() <= 7 && text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|_| is_plain).ok_or(Fault)
}
