//! The messages that describe a subset's columns.

use crate::access::View;
use crate::catalog::{Column, DefaultValue};
use crate::protocol::{
    Alter, ColumnDefault, ColumnInfo, Follow, OrderTerm, Reset, ResetReason, Response, SubsetId,
};
use serde_json::value::RawValue;

pub fn reset(id: &SubsetId, view: &View, reason: ResetReason) -> Response {
    let plan = view.plan.as_deref();
    let order = plan.iter().flat_map(|plan| &plan.order).map(|term| OrderTerm {
        column: term.field.name.clone(),
        descending: term.is_descending,
        nulls_first: term.has_nulls_first,
        collated: term.is_collated(),
        labels: term.labels(),
    });
    Response::Reset(Reset {
        order: order.collect(),
        on: plan.map(|plan| plan.link.on()).unwrap_or_default(),
        single: plan.is_some_and(|plan| plan.is_single()),
        subset: id.clone(),
        table: view.table.name(),
        key: view.key(),
        columns: columns_of(view),
        reason,
        follow: if view.is_queried() { Follow::Queried } else { Follow::Streamed },
        writable: view.is_writable(),
        foreign_keys: view.foreign_keys().collect(),
    })
}

/// `fill` is from [`View::fill_for`].
pub fn alter(id: &SubsetId, view: &View, fill: &[(&Column, &str)]) -> Option<Response> {
    let fill = fill.iter().map(|(column, json)| {
        Some((column.name.clone(), RawValue::from_string((*json).to_owned()).ok()?))
    });
    Some(Response::Alter(Alter {
        subset: id.clone(),
        key: view.key(),
        columns: columns_of(view),
        writable: view.is_writable(),
        foreign_keys: view.foreign_keys().collect(),
        fill: fill.collect::<Option<_>>()?,
    }))
}

fn columns_of(view: &View) -> Vec<ColumnInfo> {
    let columns = match &view.plan {
        Some(plan) => plan.columns.iter().map(|column| &**column).collect(),
        None => Vec::from_iter(view.columns()),
    };
    let columns = columns.into_iter().map(|column| ColumnInfo {
        name: column.name.clone(),
        type_name: column.type_name.clone(),
        base_type: column.base_type.clone(),
        nullable: column.nullable,
        generated: column.generated,
        default: column.default.as_ref().map(described),
    });
    columns.collect()
}

fn described(default: &DefaultValue) -> ColumnDefault {
    match default {
        DefaultValue::Uuid => ColumnDefault::Uuid,
        DefaultValue::Now => ColumnDefault::Now,
        DefaultValue::Constant(json) => RawValue::from_string(json.clone())
            .map_or(ColumnDefault::Other, ColumnDefault::Constant),
        DefaultValue::Other => ColumnDefault::Other,
    }
}
