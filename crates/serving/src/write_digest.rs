//! Tells a second sending of a write from another write with the same id. The ledger stores it.

use crate::canonical::canonical;
use crate::digest::digest_of;
use aws_lc_rs::digest::{SHA256, digest};
use pgwake_protocol::Write;

/// Not a setting, since every instance must come to the same digest.
const MAX_CANONICAL_CHANGES: usize = 10_000;

/// In hex. The order of fields, white space and the spelling of strings do not count.
pub fn of(role: &str, subject: &Option<serde_json::Value>, write: &Write) -> String {
    let of_change = |json: &str| match canonical(json) {
        Ok(text) => digest(&SHA256, &text),
        // Too deep, too large a number or half a character, all of which a json column can hold.
        Err(_) => digest_of(&json),
    };
    let changes = match write.each_change(MAX_CANONICAL_CHANGES) {
        Ok(changes) => {
            changes.iter().flat_map(|change| of_change(change.get()).as_ref().to_vec()).collect()
        }
        Err(_) => digest_of(&write.changes).as_ref().to_vec(),
    };
    let digest = digest_of(&(role, subject, changes));
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_ignores_spelling_and_is_the_same_in_every_release() {
        for changes in [r#"[{"a": "é", "b": [1]}]"#, r#"[{"b":[ 1 ],"a":"\u00e9"}]"#] {
            let write = format!(r#"{{"id": "{}", "changes": {changes}}}"#, "0".repeat(32));
            assert_eq!(
                of("web", &None, &serde_json::from_str(&write).unwrap()),
                "76add2f5949757b94cadfa7cabe7068dbfed8d76b66118dace797a40f514ffee"
            );
        }
    }
}
