//! A measurement beside its baseline, as a line of Markdown.

use std::fmt;

pub const HEADER: &str =
    "| work | pgwake | compared with | ratio | target | |\n| --- | --: | --- | --: | --: | --- |";

/// Of pgwake's figure over the baseline's.
#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    None,
}

#[derive(Clone)]
pub struct Row {
    pub work: String,
    pub unit: &'static str,
    pub baseline: &'static str,
    pub target: Target,
    pub ours: Vec<f64>,
    pub theirs: Vec<f64>,
}

pub fn percentile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

impl Row {
    pub fn new(
        work: impl Into<String>,
        unit: &'static str,
        baseline: &'static str,
        target: Target,
    ) -> Row {
        Row { work: work.into(), unit, baseline, target, ours: Vec::new(), theirs: Vec::new() }
    }

    pub fn add(&mut self, ours: f64, theirs: f64) {
        self.ours.push(ours);
        self.theirs.push(theirs);
    }

    pub fn ratio(&self) -> f64 {
        percentile(&self.ours, 0.5) / percentile(&self.theirs, 0.5)
    }

    pub fn is_met(&self) -> bool {
        match self.target {
            Target::AtLeast(least) => self.ratio() >= least,
            Target::AtMost(most) => self.ratio() <= most,
            Target::None => true,
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Row { work, unit, baseline, .. } = self;
        let [ours, theirs] = [&self.ours, &self.theirs].map(|values| {
            let [low, median, high] =
                [0.0, 0.5, 1.0].map(|share| figure(percentile(values, share)));
            format!("{median} ({low}–{high})")
        });
        let target = match self.target {
            Target::AtLeast(least) => format!("≥ {least}"),
            Target::AtMost(most) => format!("≤ {most}"),
            Target::None => String::new(),
        };
        let (ratio, verdict) = (
            self.ratio(),
            match self.target {
                Target::None => "",
                _ if self.is_met() => "met",
                _ => "**missed**",
            },
        );
        let decimals = if ratio < 0.1 { 3 } else { 2 };
        write!(
            out,
            "| {work}, {unit} | {ours} | {baseline}: {theirs} | {ratio:.decimals$} | {target} | {verdict} |"
        )
    }
}

fn figure(value: f64) -> String {
    match value {
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        ..10_000.0 => format!("{value:.0}"),
        _ => format!("{:.0}k", value / 1e3),
    }
}
