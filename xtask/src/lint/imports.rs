//! Reads which paths a Rust file names.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Context;
use syn::visit::{self, Visit};
use syn::{Attribute, ItemMod, ItemUse, UseTree};
use xshell::Shell;

/// A path such as `crate::pool::Card`, name by name.
pub type Names = Vec<String>;

/// Every Rust file under `root`, by its path from there.
pub fn sources_under(shell: &Shell, root: &str) -> anyhow::Result<Vec<(PathBuf, Imports)>> {
    let root = shell.current_dir().join(root);
    let (mut sources, mut unread) = (Vec::new(), vec![root.clone()]);
    while let Some(path) = unread.pop() {
        if path.is_dir() {
            unread.extend(shell.read_dir(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let imports = Imports::of(&shell.read_file(&path)?);
            let imports = imports.with_context(|| format!("cannot parse {}", path.display()))?;
            sources.push((path.strip_prefix(&root)?.into(), imports));
        }
    }
    Ok(sources)
}

/// What one file names outside its tests. The arguments of macros are not read.
#[derive(Default)]
pub struct Imports {
    paths: Vec<Names>,
    /// What each `use` has brought in, by its new name.
    by_name: BTreeMap<String, Names>,
}

impl Imports {
    pub fn of(source: &str) -> syn::Result<Self> {
        let mut imports = Self::default();
        imports.visit_file(&syn::parse_file(source)?);
        Ok(imports)
    }

    /// Those in `use` items, and those in code that have more than one name.
    pub fn paths(&self) -> impl Iterator<Item = &[String]> {
        self.paths.iter().map(Vec::as_slice)
    }

    /// The path that the file has imported as `name`.
    pub fn path_of(&self, name: &str) -> Option<&[String]> {
        self.by_name.get(name).map(Vec::as_slice)
    }

    fn add_tree(&mut self, mut path: Names, tree: &UseTree) {
        let (last, new_name) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_tree(path, &step.tree);
            }
            UseTree::Group(group) => {
                return (group.items.iter()).for_each(|tree| self.add_tree(path.clone(), tree));
            }
            UseTree::Glob(_) => return self.paths.push(path),
            UseTree::Name(name) => (&name.ident, None),
            UseTree::Rename(name) => (&name.ident, Some(name.rename.to_string())),
        };
        path.extend((last != "self").then(|| last.to_string()));
        let name = new_name.or_else(|| path.last().cloned());
        self.by_name.extend(name.map(|name| (name, path.clone())));
        self.paths.push(path);
    }
}

impl Visit<'_> for Imports {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_tree(Names::new(), &item.tree);
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        let is_condition = |attribute: &Attribute| attribute.path().is_ident("cfg");
        if !(item.ident == "tests" && item.attrs.iter().any(is_condition)) {
            visit::visit_item_mod(self, item);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            let names = path.segments.iter().map(|name| name.ident.to_string());
            self.paths.push(names.collect());
        }
        visit::visit_path(self, path);
    }
}
