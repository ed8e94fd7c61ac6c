//! The project's chores, run as `cargo xtask NAME`. Each sets up whatever it needs.

mod bench;
mod bench_burn;
mod demo;
mod lint;
mod pack;
mod project;
mod report;
mod servers;
mod test;

use clap::Parser;

use project::Project;

/// The project's chores
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    Demo(demo::Args),
    Test(test::Args),
    TestServers(servers::Args),
    Lint(lint::Args),
    BenchBurn(bench_burn::Args),
    Pack(pack::Args),
    Bench(bench::Args),
}

fn main() -> anyhow::Result<()> {
    let task = Task::parse();
    let project = Project::open()?;
    match task {
        Task::Demo(args) => demo::run(&args, &project),
        Task::Test(args) => test::run(&args, &project),
        Task::TestServers(args) => servers::run(&args, &project),
        Task::Lint(args) => lint::run(&args, &project),
        Task::BenchBurn(args) => bench_burn::run(&args, &project),
        Task::Pack(args) => pack::run(&args, &project),
        Task::Bench(args) => bench::run(&args, &project),
    }
}
