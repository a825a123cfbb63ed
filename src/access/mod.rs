//! Who a connection is, and what it may see. No I/O.
//!
//! Postgres is the permission system: a token only picks a role, and the role's grants and
//! policies decide.

mod arguments;
mod handle;
mod roles;
mod selection;
mod settings;
mod source;
mod token;
mod view;

pub use arguments::Argument;
pub use handle::{Epochs, Receipt, Signer};
pub use roles::{DEFAULT_ROLE_CLAIM, TokenRoles};
pub use selection::{Parent, Selection};
pub use settings::{ClaimSetting, advice_on, unset_among};
pub use source::{callable, enabled_table, whole_source};
pub use token::{Gate, Identity};
pub use view::{Fingerprint, View};
