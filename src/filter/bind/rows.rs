//! The rows of a bound query, as a union of inner joins.

use super::scope::Item;
use crate::filter::node::{Form, Node, Range, RangeId};
use crate::protocol::{Code, ProtocolError};

/// An inner join.
#[derive(Default, Clone)]
pub struct Arm {
    /// Each with its policy, or its call.
    pub ranges: Vec<(Range, Node)>,
    pub conditions: Vec<Node>,
    pub items: Vec<Item>,
    /// A `DISTINCT` or an `ORDER BY` was dropped, which only a count or an array can tell.
    pub is_loose: bool,
}

impl Arm {
    pub fn has(&self, range: RangeId) -> bool {
        self.ranges.iter().any(|(own, _)| own.id == range)
    }

    pub fn is_one_row(&self) -> bool {
        self.ranges.is_empty() && self.conditions.is_empty()
    }

    /// The array, if this is `SELECT unnest(array)`.
    pub fn unnested(&self, outputs: &[Node]) -> Option<&Node> {
        match (self.ranges.as_slice(), outputs) {
            (
                [(Range { id, .. }, Node { form: Form::Call(name), args })],
                [Node { form: Form::Element(of), .. }],
            ) => args.first().filter(|_| {
                name == "unnest" && id == of && args.len() == 1 && self.conditions.is_empty()
            }),
            _ => None,
        }
    }

    pub fn select(self, outputs: Vec<Node>) -> Node {
        let (ranges, extras): (Vec<Range>, Vec<Node>) = self.ranges.into_iter().unzip();
        let mut args = vec![Form::Row.of(outputs), Form::And.of(self.conditions)];
        args.extend(extras);
        Form::Select(ranges).of(args)
    }
}

/// Each arm, with what it returns.
pub type Outputs = Vec<(Arm, Vec<Node>)>;

/// The rows of a query, as a set: how often one occurs is not kept.
#[derive(Default)]
pub struct Rows {
    pub names: Vec<Option<String>>,
    pub arms: Outputs,
    pub is_limited: bool,
    pub is_ordered: bool,
    /// Outputs may then not be in Postgres's places: `USING` moves columns, and some are not streamed.
    pub has_star: bool,
}

impl Rows {
    pub fn of_one(outputs: Vec<Node>) -> Rows {
        Rows::new(vec![None; outputs.len()], vec![(Arm::default(), outputs)])
    }

    pub fn new(names: Vec<Option<String>>, arms: Outputs) -> Rows {
        Rows { names, arms, ..Rows::default() }
    }

    pub fn require_unlimited(&self) -> Result<(), ProtocolError> {
        match self.is_limited {
            true => {
                Err(Code::Unsupported
                    .because("LIMIT can be followed only where one value is wanted"))
            }
            false => Ok(()),
        }
    }

    pub fn into_arms(self, width: usize) -> Result<Vec<Node>, ProtocolError> {
        self.require_unlimited()?;
        self.into_selects(width)
    }

    pub fn into_scalar(mut self) -> Result<Node, ProtocolError> {
        match self.arms.as_mut_slice() {
            [(arm, outputs)] if arm.is_one_row() && outputs.len() == 1 && !self.has_star => {
                Ok(outputs.remove(0))
            }
            _ if self.is_ordered => {
                Err(Code::Unsupported.because("picking a row by ORDER BY cannot be followed"))
            }
            _ => Ok(Form::Scalar.of(self.into_selects(1)?)),
        }
    }

    pub fn into_exists(self) -> Node {
        Form::Exists
            .of(Vec::from_iter(self.arms.into_iter().map(|(arm, _)| arm.select(Vec::new()))))
    }

    pub fn into_array(self) -> Result<Node, ProtocolError> {
        let is_loose = self.arms.iter().any(|(arm, _)| arm.is_loose);
        exact(Form::ArrayOf { is_null_if_empty: false }.of(self.into_arms(1)?), is_loose)
    }

    /// Call before taking outputs by their places.
    pub fn require_width(&self, width: usize) -> Result<(), ProtocolError> {
        if self.has_star {
            return Err(Code::Unsupported.because("list a table's columns here, in place of *"));
        }
        match self.arms.iter().all(|(_, outputs)| outputs.len() == width) {
            true => Ok(()),
            false => {
                Err(Code::Invalid.because(format!("a subquery must return {width} column(s) here")))
            }
        }
    }

    fn into_selects(self, width: usize) -> Result<Vec<Node>, ProtocolError> {
        self.require_width(width)?;
        Ok(self.arms.into_iter().map(|(arm, outputs)| arm.select(outputs)).collect())
    }

    pub fn loosen(&mut self) {
        self.arms.iter_mut().for_each(|(arm, _)| arm.is_loose = true);
    }
}

/// Postgres works out a constant, and what it then does with a count or an array is not known here.
pub fn exact(subquery: Node, is_loose: bool) -> Result<Node, ProtocolError> {
    let reads_a_table = |node: &Node| matches!(&node.form, Form::Select(ranges) if ranges.iter().any(|range| range.source.is_some()));
    let reads_rows = |node: &Node| matches!(node.form, Form::Column(_)) || reads_a_table(node);
    match is_loose && !subquery.all().any(reads_rows) {
        true => Err(Code::Unsupported.because(
            "counting or listing claims with DISTINCT, UNION or ORDER BY cannot be followed",
        )),
        false => Ok(subquery),
    }
}
