//! The project's chores, run as `cargo xtask NAME`. Each sets up whatever it needs.

mod lint;
mod project;
mod test;

use clap::Parser;

use project::Project;

/// The project's chores
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    Test(test::Args),
    Lint(lint::Args),
}

fn main() -> anyhow::Result<()> {
    let task = Task::parse();
    let project = Project::open()?;
    match task {
        Task::Test(args) => test::run(&args, &project),
        Task::Lint(args) => lint::run(&args, &project),
    }
}
