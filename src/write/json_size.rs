//! SQL that measures a row as the protocol's JSON.

use super::target::Target;
use crate::catalog::Column;
use crate::postgres::value::Encoding;
use postgres_protocol::escape::escape_identifier as quoted;

/// SQL for the bytes of a row's JSON, with these columns.
pub fn row_bytes<'a>(target: &Target, columns: impl Iterator<Item = &'a Column>) -> String {
    let fields = Vec::from_iter(columns.map(|column| {
        let value = value_bytes(&quoted(&column.name), &column.encoding, target.is_utf8);
        format!("{} + {value}", label_bytes(column))
    }));
    format!(
        "(select 1 + sum(bytes) from unnest(array[{}]::bigint[]) bytes)::bigint",
        fields.join(", ")
    )
}

/// With the colon, and the comma or brace before it.
pub fn label_bytes(column: &Column) -> usize {
    serde_json::Value::from(column.name.as_str()).to_string().len() + 2
}

fn value_bytes(value: &str, encoding: &Encoding, is_utf8: bool) -> String {
    let printed = |value: &str| match is_utf8 {
        true => format!("octet_length(to_json({value})::text)"),
        false => format!("octet_length(convert_to(to_json({value})::text, 'UTF8'))"),
    };
    let is_string = |encoding: &Encoding| matches!(encoding, Encoding::Decimal | Encoding::Text);
    let bytes = match encoding {
        Encoding::Array { element, .. }
            if is_string(element) || matches!(**element, Encoding::Array { .. }) =>
        {
            // Each array within it has two brackets.
            format!(
                "coalesce((select sum(1 + {}) from (select unnest({value}) as element) elements) + 1
                          + 2 * (array_ndims({value}) - 1) * cardinality({value})
                              / array_length({value}, array_ndims({value})), 2)",
                value_bytes("element", element, is_utf8)
            )
        }
        _ if is_string(encoding) => printed(&format!("concat({value})")),
        _ => printed(value),
    };
    format!("case when num_nulls({value}) = 0 then {bytes} else 4 end")
}
