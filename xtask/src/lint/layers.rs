//! Holds the core's imports to the table of layers in the architecture page.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, ensure};

use super::imports::{Imports, sources_under};
use crate::project::Project;

const TABLE: &str = "docs/architecture.md";

pub fn check(project: &Project) -> anyhow::Result<()> {
    let shell = &project.shell;
    let table = shell.read_file(TABLE)?;
    let layers = Layers::new(&table, Imports::of(&shell.read_file("src/lib.rs")?)?);
    let mut faults = Vec::new();
    for (file, imports) in sources_under(shell, "src")? {
        if file != Path::new("lib.rs") {
            let fault = |import| format!("src/{} imports crate::{import}", file.display());
            faults.extend(layers.later_imports(&file, &imports)?.iter().map(fault));
        }
    }
    let list = faults.join("\n");
    ensure!(faults.is_empty(), "against the layers of {TABLE}:\n{list}");
    Ok(())
}

struct Layers {
    /// Of each module.
    ranks: BTreeMap<String, usize>,
    root: Imports,
}

impl Layers {
    fn new(table: &str, root: Imports) -> Self {
        let paths = (table.lines())
            .filter_map(|row| row.strip_prefix("| ")?.split('|').next())
            .flat_map(|cell| cell.split('`'));
        let modules = paths.filter_map(|path| path.strip_prefix("src/"));
        let ranks = modules.map(String::from).zip(0..).collect();
        Self { ranks, root }
    }

    /// Of a module, or of a name that the crate's root takes from one.
    fn rank(&self, name: &str) -> Option<&usize> {
        (self.ranks.get(name)).or_else(|| self.ranks.get(&self.root.path_of(name)?[0]))
    }

    /// The names after `crate::` that `file`, under `src`, takes from a later layer than its own.
    fn later_imports(&self, file: &Path, imports: &Imports) -> anyhow::Result<Vec<String>> {
        let module = file.iter().next().and_then(|name| name.to_str());
        let module = module.unwrap_or_default().trim_end_matches(".rs");
        let own = self.ranks.get(module);
        let own = own.with_context(|| format!("src/{module} has no place in {TABLE}"))?;
        let later = imports.paths().filter_map(|path| match path {
            [root, name, ..] if root == "crate" && self.rank(name) > Some(own) => Some(name),
            _ => None,
        });
        Ok(later.cloned().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_layer_is_found_by_its_path_or_through_the_root() {
        let table = "| `src/heap`, `src/pool` | Both |\n| `src/device` | Not `src/heap` |";
        let layers = Layers::new(table, Imports::of("pub use device::Device;").unwrap());
        let source = "use crate::{heap::Heap, Device}; fn open() { crate::device::open() }";
        let later = |file| layers.later_imports(Path::new(file), &Imports::of(source).unwrap());
        assert_eq!(later("pool/card.rs").unwrap(), ["Device", "device"]);
        assert_eq!(later("device.rs").unwrap(), [""; 0]);
        assert!(later("stranger.rs").is_err());
    }
}
