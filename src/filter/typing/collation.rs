//! Which collation an operation runs under, and whether its result can be matched exactly.

use super::{Question, Stop, Typed, Typer, unsupported};
use crate::catalog::Collation;
use crate::filter::node::{Form, Node};
use crate::filter::value::text::Folding;
use crate::protocol::Code;
use std::sync::Arc;

#[derive(Clone, PartialEq)]
pub enum Derivation {
    Default,
    Implicit(Arc<Collation>),
    Explicit(Arc<Collation>),
    Conflict,
}

impl Derivation {
    pub fn of(collation: &Collation, is_explicit: bool) -> Derivation {
        match collation.oid {
            _ if is_explicit => Derivation::Explicit(Arc::new(collation.clone())),
            Collation::DEFAULT => Derivation::Default,
            _ => Derivation::Implicit(Arc::new(collation.clone())),
        }
    }

    /// A constant's: the outermost that it names.
    pub fn within(constant: &Node) -> Derivation {
        let named = constant.all().find_map(|node| match &node.form {
            Form::Collate { collation, is_explicit } => {
                Some(Derivation::of(collation, *is_explicit))
            }
            _ => None,
        });
        named.unwrap_or(Derivation::Default)
    }

    pub(super) fn among<'t>(operands: impl IntoIterator<Item = &'t Typed>) -> Derivation {
        use Derivation::{Conflict, Default, Explicit};
        operands.into_iter().fold(Default, |held, operand| {
            match (held, operand.collation.clone()) {
                (Default, other) | (other, Default) => other,
                (first, second) if first == second => first,
                (Explicit(_), Explicit(_)) => Conflict,
                (Explicit(named), _) | (_, Explicit(named)) => Explicit(named),
                _ => Conflict,
            }
        })
    }

    /// As it leaves a subquery.
    pub fn implicit(self) -> Derivation {
        if let Derivation::Explicit(named) = self { Derivation::of(&named, false) } else { self }
    }
}

impl Typer<'_> {
    pub(super) fn require_equality(&self, derivation: &Derivation) -> Result<Collation, Stop> {
        let collation = match derivation {
            Derivation::Implicit(named) | Derivation::Explicit(named) => Some(&**named),
            Derivation::Default => self.library.collation(Collation::DEFAULT),
            Derivation::Conflict => None,
        };
        match collation {
            Some(collation) if collation.is_deterministic => Ok(collation.clone()),
            Some(collation) => Err(refused("comparing text", collation, "it is not deterministic")),
            None => Err(Code::Invalid
                .because("its operands have different collations; add COLLATE")
                .into()),
        }
    }

    pub(super) fn require_order(&self, derivation: &Derivation) -> Result<(), Stop> {
        let collation = self.require_equality(derivation)?;
        match self.library.encoding.as_str() {
            _ if !collation.orders_by_bytes => {
                Err(refused("ordering text", &collation, "only its library knows the order"))
            }
            "UTF8" | "LATIN1" | "SQL_ASCII" => Ok(()),
            other => {
                Err(unsupported(format!("text in the encoding {other} cannot be ordered exactly")))
            }
        }
    }

    /// In `SQL_ASCII`, Postgres counts bytes where we would count characters.
    pub(super) fn require_characters(&self, what: &str) -> Result<(), Stop> {
        match self.library.encoding.as_str() {
            "SQL_ASCII" => {
                Err(unsupported(format!("{what} cannot be followed in the encoding SQL_ASCII")))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn folding(&mut self, derivation: &Derivation) -> Result<Folding, Stop> {
        let collation = self.require_equality(derivation)?;
        let map = self.answers.case_maps.get(&collation.oid).cloned();
        let refuse = |why| Err(refused("folding case", &collation, why));
        match &map {
            _ if collation.folds_only_ascii => {}
            _ if self.library.encoding != "UTF8" => return refuse("the database is not in UTF8"),
            Some(map) if map.needs_context => {
                return refuse("its letters depend on their neighbours");
            }
            Some(_) => {}
            None => drop(self.questions.insert(Question::CaseMap(collation.clone()))),
        }
        Ok(Folding { collation, map })
    }
}

fn refused(what: &str, collation: &Collation, why: &str) -> Stop {
    let name = &collation.name;
    unsupported(format!(
        "{what} under the collation \"{name}\" cannot be followed, as {why}; \
         add COLLATE \"C\" to go by bytes"
    ))
}
