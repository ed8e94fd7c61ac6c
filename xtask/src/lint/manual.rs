//! Narrows a library's API to what the manual shows.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Context;
use serde_json::{Value, json};
use xshell::Shell;

/// Every word that stands in the manual's code, be that a block or a span.
pub struct Manual(BTreeSet<String>);

impl Manual {
    pub fn read(shell: &Shell, checkout: &Path) -> anyhow::Result<Self> {
        let mut pages = shell.read_dir(checkout.join("docs"))?;
        pages.retain(|page| page.is_file());
        pages.push(checkout.join("README.md"));
        let pages = pages.iter().map(|page| shell.read_file(page));
        Ok(Self::new(&pages.collect::<Result<Vec<_>, _>>()?))
    }

    fn new(pages: &[String]) -> Self {
        let code = (pages.iter()).flat_map(|page| page.split('`').skip(1).step_by(2));
        let words = code.flat_map(|code| code.split(|c: char| !c.is_alphanumeric() && c != '_'));
        Self(words.map(String::from).collect())
    }

    /// Marks all else in rustdoc's JSON as `#[doc(hidden)]`, which cargo-semver-checks passes over.
    pub fn hide_the_rest(&self, api: &mut Value) -> anyhow::Result<()> {
        let index = &mut api["index"];
        let items = index.as_object().context("rustdoc wrote no index")?;
        let unshown: Vec<_> = (items.iter())
            .filter(|(_, item)| item["name"].is_string() && !self.shows(item, index))
            .map(|(id, _)| id.clone())
            .collect();
        for id in unshown {
            let attributes = index[&id]["attrs"].as_array_mut();
            let attributes = attributes.context("rustdoc wrote no attributes")?;
            attributes.push(json!({ "other": "#[doc(hidden)]" }));
        }
        Ok(())
    }

    /// A type counts as shown if a member is, as `MemoryInfo` is by `memory_info()?.free`.
    fn shows(&self, item: &Value, index: &Value) -> bool {
        let inner = &item["inner"];
        let members = [
            "/struct/kind/plain/fields",
            "/struct/impls",
            "/enum/variants",
            "/enum/impls",
            "/trait/items",
            "/impl/items",
        ];
        let mut members = (members
            .iter()
            .filter_map(|list| inner.pointer(list)?.as_array()))
        .flatten()
        .map(|id| &index[id.to_string()])
        .filter(|member| member["inner"]["impl"]["trait"].is_null());
        let is_named = |name| self.0.contains(name);
        inner["module"].is_object()
            || item["name"].as_str().is_some_and(is_named)
            || members.any(|member| self.shows(member, index))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_stands_in_code_and_the_types_that_hold_it_stay_visible() {
        let manual = Manual::new(&["A secret.\n```rust\npool.trim().clone()\n```".into()]);
        let item = |name, inner| json!({ "name": name, "attrs": [], "inner": inner });
        let mut api = json!({ "index": {
            "0": item("Pool", json!({ "struct": { "impls": [1] } })),
            "1": { "inner": { "impl": { "items": [2, 3] } } },
            "2": item("trim", json!({})),
            "3": item("secret", json!({})),
            "4": item("Other", json!({ "struct": { "impls": [5] } })),
            "5": { "inner": { "impl": { "trait": {}, "items": [6] } } },
            "6": item("clone", json!({})),
        }});
        manual.hide_the_rest(&mut api).unwrap();
        let is_hidden = |id: &str| api["index"][id]["attrs"] != json!([]);
        assert_eq!(
            ["0", "2", "3", "4"].map(is_hidden),
            [false, false, true, true]
        );
    }
}
