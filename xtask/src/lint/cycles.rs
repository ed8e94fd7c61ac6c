//! Finds files that import each other, directly or by way of others.
//!
//! A name counts as taken from the file that defines it, whoever exports it again. What a file
//! takes from its parent modules does not count, and neither do its tests.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use anyhow::ensure;

use super::imports::{Imports, Names, sources_under};
use crate::project::Project;

const CRATES: [&str; 2] = ["src", "cli/src"];

pub fn check(project: &Project) -> anyhow::Result<()> {
    let mut faults = Vec::new();
    for root in CRATES {
        let sources = sources_under(&project.shell, root)?;
        let cycles = Crate::new(sources).cycles();
        faults.extend(cycles.iter().map(|cycle| format!("in {root}: {cycle}")));
    }
    ensure!(faults.is_empty(), "import cycles:\n{}", faults.join("\n"));
    Ok(())
}

/// Each file, by the path of its module.
struct Crate(BTreeMap<Names, (PathBuf, Imports)>);

impl Crate {
    fn new(sources: Vec<(PathBuf, Imports)>) -> Self {
        let sources = sources.into_iter();
        Self(sources.map(|file| (module_of(&file.0), file)).collect())
    }

    /// The shortest cycle through each file that is in one.
    fn cycles(&self) -> BTreeSet<String> {
        let graph: Graph = (self.0.iter())
            .map(|(module, (file, imports))| {
                let sources = (imports.paths()).filter_map(|path| self.source_of(module, path));
                let others = sources.filter(|source| !module.starts_with(source));
                (&**file, others.map(|other| &*self.0[&other].0).collect())
            })
            .collect();
        let describe = |mut cycle: Vec<&Path>| {
            // From the same file, whichever one it was found from.
            let first = (0..cycle.len()).min_by_key(|&index| cycle[index]);
            cycle.rotate_left(first.unwrap_or(0));
            let names = cycle.iter().chain(&cycle[..1]);
            let names: Vec<_> = names.map(|file| file.to_string_lossy()).collect();
            names.join(" -> ")
        };
        let cycles = graph.keys().filter_map(|file| shortest_cycle(&graph, file));
        cycles.map(describe).collect()
    }

    /// The module that defines what `path` means in `module`, if that is one of this crate's.
    fn source_of(&self, module: &[String], path: &[String]) -> Option<Names> {
        let [name, rest @ ..] = path else {
            return Some(module.into());
        };
        let child = [module, &path[..1]].concat();
        let imported = self.0.get(module)?.1.path_of(name);
        // `use log;` names another crate, and would lead back to itself.
        let imported = imported.filter(|&imported| imported != &path[..1]);
        match (name.as_str(), imported) {
            ("crate", _) => self.source_of(&[], rest),
            ("super", _) => self.source_of(module.split_last()?.1, rest),
            ("self", _) => self.source_of(module, rest),
            _ if self.0.contains_key(&child) && !(rest.is_empty() && imported.is_some()) => {
                self.source_of(&child, rest)
            }
            // A function may have its crate's name, as in `use anyhow::anyhow`.
            (_, Some(imported)) if imported[0] != *name || self.0.contains_key(&child) => {
                self.source_of(module, &[imported, rest].concat())
            }
            _ => Some(module.into()),
        }
    }
}

/// The files that each file imports.
type Graph<'a> = BTreeMap<&'a Path, BTreeSet<&'a Path>>;

fn shortest_cycle<'a>(graph: &Graph<'a>, start: &'a Path) -> Option<Vec<&'a Path>> {
    let (mut ways, mut seen) = (VecDeque::from([vec![start]]), BTreeSet::new());
    while let Some(way) = ways.pop_front() {
        for &next in graph.get(way.last()?).into_iter().flatten() {
            if next == start {
                return Some(way);
            } else if seen.insert(next) {
                ways.push_back([&way[..], &[next]].concat());
            }
        }
    }
    None
}

fn module_of(file: &Path) -> Names {
    let path = file.with_extension("");
    let mut names: Names = (path.iter().map(|name| name.to_string_lossy().into())).collect();
    let is_root = names == ["lib"] || names == ["main"];
    names.pop_if(|name| is_root || name == "mod");
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cycles(files: &[(&str, &str)]) -> Vec<String> {
        let parse = |&(file, text): &(&str, &str)| (file.into(), Imports::of(text).unwrap());
        let cycles = Crate::new(files.iter().map(parse).collect()).cycles();
        cycles.into_iter().collect()
    }

    #[test]
    fn a_cycle_is_found_through_exports_renames_and_paths_in_code() {
        let files = [
            ("lib.rs", "pub use pool::Card as Gpu; pub use log;"),
            ("pool/mod.rs", "pub use card::Card;"),
            ("pool/card.rs", "use super::lane::{self};"),
            ("pool/lane.rs", "fn f() { crate::hook::enter() }"),
            ("hook.rs", "use crate::{Gpu, log}; use anyhow::anyhow;"),
        ];
        let expected = "hook.rs -> pool/card.rs -> pool/lane.rs -> hook.rs";
        assert_eq!(cycles(&files), [expected]);
    }

    #[test]
    fn parents_and_tests_make_no_cycle() {
        let files = [
            ("main.rs", "use pool::Pool; struct Cli;"),
            ("pool/mod.rs", "use lane::Lane; pub struct Pool;"),
            ("pool/lane.rs", "use super::Pool; use crate::{Cli, heap};"),
            ("heap.rs", "#[cfg(test)] mod tests { use crate::Pool; }"),
        ];
        assert_eq!(cycles(&files), [""; 0]);
    }
}
