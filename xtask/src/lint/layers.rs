//! Holds the core's imports to the table of layers in the architecture page.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, ensure};
use syn::visit::{self, Visit};
use syn::{Item, ItemUse, UseTree};

use crate::project::Project;

const TABLE: &str = "docs/architecture.md";

pub fn check(project: &Project) -> anyhow::Result<()> {
    let shell = &project.shell;
    let table = shell.read_file(TABLE)?;
    let layers = Layers::new(&table, &shell.read_file("src/lib.rs")?)?;
    let sources = shell.current_dir().join("src");
    let mut faults = Vec::new();
    let mut unread = vec![sources.clone()];
    while let Some(path) = unread.pop() {
        let name = path.strip_prefix(&sources)?;
        if path.is_dir() {
            unread.extend(shell.read_dir(&path)?);
        } else if name != Path::new("lib.rs") {
            let later = layers.later_imports(name, &shell.read_file(&path)?)?;
            let fault = |import| format!("src/{} imports crate::{import}", name.display());
            faults.extend(later.iter().map(fault));
        }
    }
    let list = faults.join("\n");
    ensure!(faults.is_empty(), "against the layers of {TABLE}:\n{list}");
    Ok(())
}

struct Layers {
    /// Of each module, and of each name that the crate's root takes from one.
    ranks: BTreeMap<String, usize>,
}

impl Layers {
    fn new(table: &str, root: &str) -> anyhow::Result<Self> {
        let paths = (table.lines())
            .filter_map(|row| row.strip_prefix("| ")?.split('|').next())
            .flat_map(|cell| cell.split('`'));
        let modules = paths.filter_map(|path| path.strip_prefix("src/"));
        let mut ranks: BTreeMap<_, _> = modules.map(String::from).zip(0..).collect();
        for item in syn::parse_file(root)?.items {
            let Item::Use(export) = item else { continue };
            for path in paths_of(&export.tree) {
                if let Some(&rank) = ranks.get(&path[0]) {
                    ranks.entry(path[path.len() - 1].clone()).or_insert(rank);
                }
            }
        }
        Ok(Self { ranks })
    }

    /// What `source`, which is at `file` under `src`, takes from a later layer than its own.
    fn later_imports(&self, file: &Path, source: &str) -> anyhow::Result<Vec<String>> {
        let module = file.iter().next().and_then(|name| name.to_str());
        let module = module.unwrap_or_default().trim_end_matches(".rs");
        let own = self.ranks.get(module);
        let own = own.with_context(|| format!("src/{module} has no place in {TABLE}"))?;
        let mut imports = Imports::default();
        imports.visit_file(&syn::parse_file(source)?);
        imports.0.retain(|name| self.ranks.get(name) > Some(own));
        Ok(imports.0)
    }
}

/// The name after `crate::`, wherever that stands.
#[derive(Default)]
struct Imports(Vec<String>);

impl Imports {
    fn note(&mut self, path: Vec<String>) {
        if let [root, name, ..] = &path[..]
            && root == "crate"
        {
            self.0.push(name.clone());
        }
    }
}

impl Visit<'_> for Imports {
    fn visit_item_use(&mut self, item: &ItemUse) {
        for path in paths_of(&item.tree) {
            self.note(path);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let segments = path.segments.iter();
        self.note(segments.map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }
}

fn paths_of(tree: &UseTree) -> Vec<Vec<String>> {
    match tree {
        UseTree::Path(path) => (paths_of(&path.tree).into_iter())
            .map(|rest| [vec![path.ident.to_string()], rest].concat())
            .collect(),
        UseTree::Group(group) => group.items.iter().flat_map(paths_of).collect(),
        UseTree::Name(name) => vec![vec![name.ident.to_string()]],
        UseTree::Rename(name) => vec![vec![name.ident.to_string()]],
        UseTree::Glob(_) => vec![vec!["*".into()]],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_layer_is_found_by_its_path_or_through_the_root() {
        let table = "| `src/heap`, `src/pool` | Both |\n| `src/device` | Not `src/heap` |";
        let layers = Layers::new(table, "pub use device::{Device, Pool};").unwrap();
        let source = "use crate::{heap::Heap, Device}; fn open() { crate::device::open() }";
        let later = |file| layers.later_imports(Path::new(file), source);
        assert_eq!(later("pool/card.rs").unwrap(), ["Device", "device"]);
        assert_eq!(later("device.rs").unwrap(), [""; 0]);
        assert!(later("stranger.rs").is_err());
    }
}
