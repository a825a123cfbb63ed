//! Postgres's dialect, with a meter on the parser.
//!
//! sqlparser tries one reading of a text after another, which takes exponential time for some nested
//! forms. It consults its dialect at nearly every token, so that is where its steps are counted.

use sqlparser::ast::{DataType, Expr};
use sqlparser::dialect::{BindPlaceholderStyle, Dialect, PostgreSqlDialect, Precedence};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use std::any::TypeId;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

/// Several times what the densest text takes that is read once.
const STEPS_PER_TOKEN: usize = 64;
const SPARE_STEPS: usize = 1_000;
/// A list of bare names is read without a step, so coming back to one place has its own limit.
const MAX_VISITS: u8 = 32;

const POSTGRES: PostgreSqlDialect = PostgreSqlDialect {};

pub struct Exhausted;

#[derive(Debug)]
struct Metered {
    spare_steps: Cell<usize>,
    /// For each token, and for the end.
    visits: Vec<Cell<u8>>,
}

/// Gives `parse` a dialect that stops it after work in proportion to `tokens`.
pub fn metered<T>(tokens: usize, parse: impl FnOnce(&dyn Dialect) -> T) -> Result<T, Exhausted> {
    let dialect = Metered {
        spare_steps: Cell::new(SPARE_STEPS + STEPS_PER_TOKEN * tokens),
        visits: vec![Cell::new(0); tokens + 1],
    };
    catch_unwind(AssertUnwindSafe(|| parse(&dialect))).map_err(|cause| {
        cause.downcast().map_or_else(|panic| resume_unwind(panic), |exhausted| *exhausted)
    })
}

/// Most hooks cannot return an error, and the parser takes one from the others as a reason to try
/// another reading. So it is stopped by unwinding, which prints nothing, unlike a panic.
fn stop() -> ! {
    resume_unwind(Box::new(Exhausted))
}

impl Metered {
    fn step(&self) {
        self.spare_steps.set(self.spare_steps.get().checked_sub(1).unwrap_or_else(|| stop()));
    }

    fn visit(&self, parser: &Parser<'_>) {
        self.step();
        let visits = &self.visits[parser.index().min(self.visits.len() - 1)];
        if visits.replace(visits.get() + 1) == MAX_VISITS {
            stop();
        }
    }
}

macro_rules! forward {
    ($(fn $name:ident($($arg:ident: $kind:ty),*) -> $result:ty;)*) => {
        $(fn $name(&self, $($arg: $kind),*) -> $result {
            self.step();
            POSTGRES.$name($($arg),*)
        })*
    };
    ($($flag:ident)*) => { forward! { $(fn $flag() -> bool;)* } };
}

/// Must forward every method that `PostgreSqlDialect` defines. Compare them when sqlparser is updated.
impl Dialect for Metered {
    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        self.visit(parser);
        POSTGRES.parse_prefix(parser)
    }

    fn is_table_factor_alias(&self, explicit: bool, word: &Keyword, parser: &mut Parser) -> bool {
        self.visit(parser);
        POSTGRES.is_table_factor_alias(explicit, word, parser)
    }

    forward! {
        fn dialect() -> TypeId;
        fn parse_data_type(parser: &mut Parser) -> Option<Result<DataType, ParserError>>;
        fn get_next_precedence(parser: &Parser) -> Option<Result<u8, ParserError>>;
        fn prec_value(precedence: Precedence) -> u8;
        fn identifier_quote_style(identifier: &str) -> Option<char>;
        fn ordered_bind_placeholder_style() -> Option<BindPlaceholderStyle>;
        fn is_delimited_identifier_start(letter: char) -> bool;
        fn is_identifier_start(letter: char) -> bool;
        fn is_identifier_part(letter: char) -> bool;
        fn is_custom_operator_part(letter: char) -> bool;
        fn is_reserved_for_identifier(word: Keyword) -> bool;
        fn is_table_alias(word: &Keyword, parser: &mut Parser) -> bool;
        fn is_interval_qualifier(word: Keyword) -> bool;
        fn is_custom_type_typed_string(first: Keyword, is_qualified: bool) -> bool;
        fn supports_string_literal_column_alias(explicit: bool) -> bool;
        fn supports_string_literal_table_alias(explicit: bool) -> bool;
    }

    forward! {
        supports_cte_materialization supports_unicode_string_literal
        supports_filter_during_aggregation supports_group_by_expr supports_drop_group
        supports_alter_user_as_alter_role supports_create_group supports_create_role_if_not_exists
        allow_extract_custom allow_extract_single_quotes supports_create_index_with_clause
        supports_sql_option_without_value supports_explain_with_utility_options
        supports_listen_notify supports_exclude_constraint supports_factorial_operator
        supports_bitwise_shift_operators supports_tilde_like_match_operator
        supports_comparison_in_between_low_bound supports_comment_on supports_load_extension
        supports_named_fn_args_with_colon_operator supports_named_fn_args_with_expr_name
        supports_named_fn_args_with_assignment_operator supports_empty_projections
        supports_nested_comments supports_copy_from_stdin_data supports_string_escape_constant
        supports_numeric_literal_underscores supports_non_decimal_integer_literals
        supports_array_typedef_with_brackets supports_geometric_types
        supports_order_by_using_operator supports_set_names supports_alter_column_type_using
        supports_left_associative_joins_without_parens supports_notnull_operator
        supports_interval_options supports_insert_table_alias
        supports_create_table_like_parenthesized supports_select_wildcard_with_alias
        supports_comma_separated_trim supports_xml_expressions supports_aliased_function_args
        supports_comment_optimizer_hint supports_add_column_if_not_exists
        supports_attach_partition_of supports_detach_partition_of
        supports_table_inheritance_markers supports_column_generic_options
    }
}
