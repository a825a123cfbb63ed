//! Tells a second sending of a write from another write with the same id. The ledger stores it.

use super::canonical::canonical;
use crate::access::Identity;
use crate::digest::digest_of;
use crate::protocol::Write;
use aws_lc_rs::digest::{SHA256, digest};

/// Not a setting, since every instance must come to the same digest.
const MAX_CANONICAL_CHANGES: usize = 10_000;

/// In hex. The order of fields, white space and the spelling of strings do not count.
pub fn of(identity: &Identity, write: &Write) -> String {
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
    let digest = digest_of(&(&identity.role, &identity.subject, changes));
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The same in every instance and release.
pub fn short_hash(value: &impl serde::Serialize) -> u64 {
    digest_of(value).as_ref()[..6].iter().fold(0, |hash, byte| hash << 8 | u64::from(*byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_ignores_spelling_and_is_the_same_in_every_release() {
        let identity = Identity { role: "web".into(), claims: "{}".into(), ..Identity::default() };
        for changes in [r#"[{"a": "é", "b": [1]}]"#, r#"[{"b":[ 1 ],"a":"\u00e9"}]"#] {
            let write = format!(r#"{{"id": "{}", "changes": {changes}}}"#, uuid::Uuid::new_v4());
            assert_eq!(
                of(&identity, &serde_json::from_str(&write).unwrap()),
                "76add2f5949757b94cadfa7cabe7068dbfed8d76b66118dace797a40f514ffee"
            );
        }
    }
}
