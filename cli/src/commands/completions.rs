//! `tallow completions`.

use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;

use super::Status;
use crate::{Cli, output::Output};

const EXAMPLES: &str = "\
Examples:
  tallow completions bash > ~/.local/share/bash-completion/completions/tallow
  tallow completions fish > ~/.config/fish/completions/tallow.fish";

/// Print a completion script for a shell
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The shell that will load the script
    shell: Shell,
}

pub fn run(args: Args, output: &Output) -> anyhow::Result<Status> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "tallow", &mut script);
    let script = String::from_utf8(script)?;
    output.result(&json!({ "script": script }), &script)?;
    Ok(Status::Done)
}
