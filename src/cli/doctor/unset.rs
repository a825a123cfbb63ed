//! Whether the settings that nothing sets can change which rows a role gets.

use crate::filter::{Form, Node, Rule};
use crate::postgres::Session;

/// They cannot where each is read beside an alternative that always holds, such as `USING (true)`.
pub async fn can_matter(session: &Session, rule: &Rule, unset: &[&str]) -> bool {
    let trees = Vec::from_iter(rule.parts().map(|part| part.unpack()));
    let mut pending = Vec::from_iter(&trees);
    while let Some(node) = pending.pop() {
        if matches!(&node.form, Form::Setting { name, .. } if unset.contains(&name.as_str())) {
            return true;
        }
        if !matches!(node.form, Form::Or) || !always_holds(session, node).await {
            pending.extend(&node.args);
        }
    }
    false
}

async fn always_holds(session: &Session, condition: &Node) -> bool {
    let mut alternatives = vec![condition];
    while let Some(node) = alternatives.pop() {
        if matches!(node.form, Form::Or | Form::Origin { .. }) {
            alternatives.extend(&node.args);
        } else if node.is_constant() && !node.reads_claims() {
            let answer = session.optional_row(&format!("select where {}", node.sql()), &[]).await;
            if matches!(answer, Ok(Some(_))) {
                return true;
            }
        }
    }
    false
}
