//! Binds the constraints that a cast to a domain checks.

use super::Binder;
use super::scope::{Arguments, Context, Scope};
use crate::catalog::{SchemaObjects, UserType};
use crate::filter::kind::Kind;
use crate::filter::node::{Domain, Form, Node};
use crate::filter::plpgsql::Conflict;
use crate::protocol::{Code, ProtocolError};
use postgres_protocol::escape::escape_identifier;
use std::sync::Arc;

/// A domain whose constraints apply to a type's values, or to their elements.
struct Layer<'a> {
    domain: &'a UserType,
    is_of_elements: bool,
}

impl Binder<'_> {
    /// `convert` casts the value to the base type of the type `oid`.
    pub(super) fn checked(
        &mut self,
        value: Node,
        oid: u32,
        convert: impl FnOnce(Node) -> Node,
    ) -> Result<Node, ProtocolError> {
        let library = &self.catalog.library;
        let layers = constrained_layers(oid, library);
        let Some(named) = user_type(oid, library).filter(|_| !layers.is_empty()) else {
            return Ok(convert(value));
        };
        let brackets = if named.array_oid == oid { "[]" } else { "" };
        let (schema, name) = (escape_identifier(&named.schema), escape_identifier(&named.name));
        let sql_name = format!("{schema}.{name}{brackets}");
        self.constraints.extend(layers.iter().map(|layer| {
            let UserType { oid, is_not_null, checks, .. } = layer.domain;
            crate::digest::short_digest_of(&(oid, is_not_null, checks))
        }));

        // Postgres checks nothing of a value that has the type already.
        let mut is_met = has_type(&value, oid);
        if !is_met && layers.iter().any(|layer| layer.domain.has_impure_check) {
            // A policy's literal is the same for every row, and each snapshot has Postgres check it.
            is_met = !self.open.is_empty() && value.is_constant() && !value.reads_claims();
            if !is_met {
                return Err(Code::Unsupported.because(format!(
                    "a cast to the domain {sql_name} cannot be followed, as its constraint calls a \
                     function that is not Postgres's own or not immutable; cast to its base type"
                )));
            }
        }
        let mut args = vec![convert(value)];
        // Postgres checks a constant itself.
        if !is_met && !args[0].is_constant() && !self.delegates() {
            args.extend(self.test_of(&layers, &args[0])?);
        }
        let base = Kind::of(oid, "", library);
        Ok(Form::Checked(Arc::new(Domain { oid, sql_name, base, is_met })).of(args))
    }

    /// What is false for a value that breaks a constraint. `None` if that cannot be followed.
    fn test_of(
        &mut self,
        layers: &[Layer<'_>],
        value: &Node,
    ) -> Result<Option<Node>, ProtocolError> {
        if layers.iter().any(|layer| layer.is_of_elements) {
            return Ok(None);
        }
        let values = [(Some("value".into()), self.copy(value)?)];
        let context = Context {
            arguments: Arguments::Routine { name: "", values: &values, conflict: Conflict::Column },
            ..Context::new(&self.catalog.library, self.users_role)
        };
        let mut tests = Vec::new();
        for Layer { domain, .. } in layers {
            if domain.is_not_null {
                tests.push(Form::IsNull.of([self.copy(value)?]).negated_if(true));
            }
            for check in &domain.checks {
                // The client's own text did not bring these parts.
                if self.open.is_empty() && self.spare_nodes >= check.len() {
                    self.spare_nodes -= check.len();
                    self.clients_spare_nodes += check.len();
                }
                match self.text(check, &Scope::new(&context)) {
                    Ok(test) => tests.push(test),
                    Err(refusal) if refusal.code == Code::TooLarge => return Err(refusal),
                    Err(_) => return Ok(None),
                }
            }
        }
        Ok(Some(Form::And.of(tests)))
    }
}

fn user_type(oid: u32, library: &SchemaObjects) -> Option<&UserType> {
    library.types.iter().find(|known| [known.oid, known.array_oid].contains(&oid))
}

fn constrained_layers(mut oid: u32, library: &SchemaObjects) -> Vec<Layer<'_>> {
    let (mut layers, mut is_of_elements) = (Vec::new(), false);
    while let Some(domain @ UserType { base: Some((base, _)), .. }) = user_type(oid, library) {
        is_of_elements |= domain.array_oid == oid;
        if domain.is_not_null || !domain.checks.is_empty() {
            layers.push(Layer { domain, is_of_elements });
        }
        oid = *base;
    }
    layers
}

/// Whether it is evident that Postgres gives the value this very type.
fn has_type(value: &Node, oid: u32) -> bool {
    let all = |values: &[Node]| values.iter().all(|value| has_type(value, oid));
    crate::filter::with_stack(|| match &value.form {
        Form::Column(field) => field.type_oid == oid,
        Form::Checked(domain) => domain.oid == oid,
        Form::Origin { .. } | Form::Collate { .. } | Form::Coalesce | Form::Scalar => {
            all(&value.args)
        }
        Form::Select(_) => all(&value.args[0].args),
        _ => false,
    })
}
