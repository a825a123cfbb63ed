//! Conditions: a role's policies and a subset's `where`, evaluated as Postgres would. No I/O.
//!
//! ```text
//! SQL ─► parse ─► bind ─► Rule ─► typing ─► plan ─► Program, and with its sets a Filter
//! ```
//!
//! `print` gives Postgres the constants to work out, and the `where` for a snapshot.
//!
//! What cannot be matched exactly is refused. Where that shows only on some row, the result is a
//! [`Fault`], and the caller leaves the question to Postgres.

mod bind;
mod describe;
mod dialect;
mod difference;
mod directory;
mod evaluate;
mod expr;
mod index;
mod index_keys;
mod kind;
mod level;
mod live;
mod node;
mod packed;
mod parents;
pub mod parse;
mod plan;
mod plpgsql;
mod print;
mod probe;
mod program;
mod set;
mod texts;
mod typing;
mod value;

pub use bind::{CLOCKS, Condition, Delegated, Rule, has_relative_time};
pub use difference::{Difference, Interests, Transition};
pub use directory::{Directory, Place};
pub use index::{Index, Interest, MAX_INDEXED_VALUES, MAX_PROBED_BYTES};
pub use index_keys::IndexKeys;
pub use kind::{Kind, Target};
pub use level::Level;
pub use live::Filter;
pub use node::{Field, Form, Node, RangeId, TableSource};
pub use parents::{Histories, History, Join, KeyedRows, Parents, ParentsAt, Path, Route};
pub use parse::MAX_NESTING;
pub use probe::KeyProbes;
pub use program::{Compiled, Program, too_much_memory};
pub use set::{ChangedKeys, Delta, Key, Set, Size};
pub use texts::Texts;
pub use typing::{Answers, Question};
pub use value::text::CaseMap;
pub use value::{Fault, Fuel, Value};

/// For each level of a recursion over a tree that a client may have made as deep as it is allowed.
fn with_stack<T>(work: impl FnOnce() -> T) -> T {
    stacker::maybe_grow(256 << 10, 2 << 20, work)
}

fn too_many_parts() -> crate::protocol::ProtocolError {
    crate::protocol::Code::TooLarge.because("written out in full, it has too many parts")
}
