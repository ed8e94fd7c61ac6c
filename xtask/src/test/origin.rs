//! The two ways in which a stranger gets tallow: from a git URL, and as packages.

use std::path::{Path, PathBuf};

use xshell::cmd;

use crate::project::Project;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const PUBLISHED: [&str; 7] = [
    "tallow",
    "tallow-burn",
    "tallow-candle",
    "tallow-cli",
    "tallow-preload",
    "tallow-preload-embed",
    "tallow-sim",
];

/// The files as they are now, committed or not. Their path is the same in every run, so that cargo
/// keeps one copy of them and not one a run.
pub enum Origin {
    Git(PathBuf),
    /// A folder of unpacked packages, which stands in for the registry.
    Packages(PathBuf),
}

impl Origin {
    /// Makes each when its turn comes.
    pub fn each(project: &Project) -> impl Iterator<Item = anyhow::Result<Self>> {
        [Self::git, Self::packages]
            .into_iter()
            .map(|make| make(project))
    }

    fn git(project: &Project) -> anyhow::Result<Self> {
        let shell = &project.shell;
        let (checkout, repository) = (
            shell.current_dir(),
            project.target.join("outside-repository"),
        );
        shell.remove_path(&repository)?;
        cmd!(shell, "git init --quiet {repository}").run()?;
        let git = || {
            cmd!(
                shell,
                "git --git-dir={repository}/.git --work-tree={checkout}"
            )
            .args(["-c", "user.name=test", "-c", "user.email=test@localhost"])
            .args(["-c", "commit.gpgsign=false"])
        };
        git().args(["add", "--all"]).run()?;
        git().args(["commit", "--quiet", "--message=Test"]).run()?;
        Ok(Self::Git(repository))
    }

    /// They are verified by the builds that follow.
    fn packages(project: &Project) -> anyhow::Result<Self> {
        let Project { shell, target, .. } = project;
        let selection = PUBLISHED.map(|name| format!("--package={name}"));
        cmd!(
            shell,
            "cargo package --quiet --no-verify --allow-dirty {selection...}"
        )
        .run()?;
        // Not under the checkout, or cargo would take them for members of its workspace.
        let folder = tallow_sim::cache_directory()?.join("outside-packages");
        shell.remove_path(&folder)?;
        shell.create_dir(&folder)?;
        for name in PUBLISHED {
            cmd!(
                shell,
                "tar -xmf {target}/package/{name}-{VERSION}.crate -C {folder}"
            )
            .run()?;
        }
        Ok(Self::Packages(folder))
    }

    /// What follows a crate's name in a manifest's dependency on it.
    pub fn dependency(&self) -> String {
        match self {
            Self::Git(repository) => format!("git = {:?}", url(repository)),
            Self::Packages(_) => format!("version = {VERSION:?}"),
        }
    }

    /// What a manifest that depends on `names` must end with.
    pub fn patches(&self, names: &[&str]) -> String {
        let Self::Packages(folder) = self else {
            return String::new();
        };
        let patch = |name| format!("{name}.path = {:?}\n", unpacked(folder, name));
        let patches: String = names.iter().copied().map(patch).collect();
        format!("\n[patch.crates-io]\n{patches}")
    }

    /// Installs the `tallow` program under `root`, and returns its path.
    pub fn install(&self, project: &Project, root: &Path) -> anyhow::Result<PathBuf> {
        let shell = &project.shell;
        // In the usual target directory cargo would take the checkout's own build for this one.
        let builds = project.target.join("outside-install");
        let install = cmd!(
            shell,
            "cargo install --debug --root {root} --target-dir {builds}"
        );
        match self {
            Self::Git(repository) => install
                .args(["tallow-cli", "--git", &url(repository)])
                .run()?,
            Self::Packages(folder) => {
                let patches = root.join("patches.toml");
                let needed = [
                    "tallow",
                    "tallow-preload",
                    "tallow-preload-embed",
                    "tallow-sim",
                ];
                shell.write_file(&patches, self.patches(&needed))?;
                let install = install.arg("--config").arg(patches);
                install
                    .arg("--path")
                    .arg(unpacked(folder, "tallow-cli"))
                    .run()?;
            }
        }
        Ok(root.join("bin/tallow"))
    }

    /// Deletes what cargo would not keep for itself, once it has fetched everything.
    pub fn vanish(&self, project: &Project) -> anyhow::Result<()> {
        let gone = match self {
            Self::Git(repository) => vec![repository.clone()],
            Self::Packages(folder) => ["tallow-cli", "tallow-preload", "tallow-sim"]
                .map(|name| unpacked(folder, name))
                .into(),
        };
        Ok(gone
            .iter()
            .try_for_each(|path| project.shell.remove_path(path))?)
    }
}

fn url(repository: &Path) -> String {
    format!("file://{}", repository.display())
}

fn unpacked(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("{name}-{VERSION}"))
}
