//! Links the subsets of a `SUBSCRIBE` to their parents. No I/O.

use super::admission::Asked;
use crate::access::{Selection, whole_source};
use crate::catalog::Catalog;
use crate::digest::short_digest_of;
use crate::protocol::{Code, MAX_DEPTH, MAX_SCREEN_SUBSETS, ProtocolError, SubsetId};
use crate::screen::{Clauses, Columns, Link, Parent};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

/// Returns them with each screen's side by side. A child then has its `on` and its parent's selection,
/// and a parent has the columns that its children need. Linking them again changes nothing.
pub fn link(asked: Vec<Asked>, catalog: &Catalog, role: &str) -> Vec<Asked> {
    let ids = HashSet::<_>::from_iter(asked.iter().map(|asked| asked.id.clone()));
    let (mut children, mut roots) = (HashMap::<SubsetId, Vec<Asked>>::new(), Vec::new());
    for subset in asked {
        match subset.selection.as_ref().ok().and_then(|selection| selection.parent.as_ref()) {
            Some(parent) => children.entry(parent.id.clone()).or_default().push(subset),
            None => roots.push(subset),
        }
    }
    let mut linker = Linker { catalog, role, children, linked: Vec::new(), screen_start: 0 };
    for root in roots {
        linker.screen_start = linker.linked.len();
        linker.add(root, 1);
    }

    let Linker { children, mut linked, .. } = linker;
    for (parent, children) in children {
        let refusal = Code::Invalid.because(match ids.contains(&parent) {
            true => {
                format!("its parent, \"{parent:.80}\", is refused, or is among its descendants")
            }
            false => {
                format!("`parent` is the id of another subset, and none is called \"{parent:.80}\"")
            }
        });
        linked.extend(
            children.into_iter().map(|child| Asked { selection: Err(refusal.clone()), ..child }),
        );
    }
    linked
}

struct Linker<'a> {
    catalog: &'a Catalog,
    role: &'a str,
    /// Those yet to be linked, by their parent's id.
    children: HashMap<SubsetId, Vec<Asked>>,
    linked: Vec<Asked>,
    screen_start: usize,
}

impl Linker<'_> {
    fn add(&mut self, mut subset: Asked, depth: usize) {
        if self.linked.len() - self.screen_start >= MAX_SCREEN_SUBSETS {
            let message = format!("a subset and its descendants are at most {MAX_SCREEN_SUBSETS}");
            subset.selection = Err(Code::TooLarge.because(message));
        }
        let found = subset
            .selection
            .as_mut()
            .ok()
            .and_then(|own| Some((own, self.children.remove(&subset.id)?)));
        let Some((parent, mut children)) = found else { return self.linked.push(subset) };
        // So that viewers of one screen share it, in whatever order they ask.
        children.sort_by(|a, b| a.id.cmp(&b.id));
        for child in &mut children {
            if let Ok(own) = &mut child.selection
                && let Err(refusal) = self.join(own, parent, depth)
            {
                child.selection = Err(refusal);
            }
        }
        let (digest, selection) = (short_digest_of(parent), Arc::new(parent.clone()));
        self.linked.push(subset);
        for mut child in children {
            if let Some(parent) = child.selection.as_mut().ok().and_then(|own| own.parent.as_mut())
            {
                (parent.selection, parent.digest) = (Some(selection.clone()), digest);
            }
            self.add(child, depth + 1);
        }
    }

    fn join(
        &self,
        child: &mut Selection,
        parent: &mut Selection,
        depth: usize,
    ) -> Result<(), ProtocolError> {
        if depth >= MAX_DEPTH {
            return Err(Code::TooLarge
                .because(format!("a subset and its ancestors are at most {MAX_DEPTH}")));
        } else if !parent.with_rows {
            return Err(Code::Unsupported.because("its parent has no rows, but only changes"));
        }
        let source = |selection: &Selection| whole_source(self.catalog, selection, self.role);
        let (own, parents, plain) = (source(child)?, source(parent)?, Clauses::default());
        let own = Columns::of(self.catalog, &own, self.role);
        let bound = Parent {
            columns: Columns::of(self.catalog, &parents, self.role),
            clauses: parent.clauses.as_deref().unwrap_or(&plain),
        };
        let clauses = child.clauses.get_or_insert_default();
        let on = Link::bind(own, clauses.on.as_ref(), &bound)?.on();
        let key = bound.columns.table.key.clone();

        parent.clauses.get_or_insert_default();
        if let Some(names) = &mut parent.columns {
            let has = |name: &&String| key.contains(name) || names.iter().any(|own| own == *name);
            let missing = on.values().filter(|name| !has(name)).map(String::as_str);
            *names = names.iter().chain(missing).collect();
        }
        clauses.on = Some(on);
        Ok(())
    }
}
