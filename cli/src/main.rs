//! The `tallow` program.

mod cards;
mod commands;
mod driver;
mod files;
mod html;
mod interrupt;
mod output;
mod preload;
mod process;
mod replay;
mod sim;
mod supervise;
mod top;
mod trace;
mod trace_file;

use std::process::ExitCode;

use clap::Parser;
use tallow::__private::CallError;

use commands::Command;
use output::{Output, Status};

const EXIT_STATUS: &str = "\
Exit status:
  0  done
  1  it did not fit, a check failed, or a process did not answer
  2  bad input";

/// Inspect, simulate and plan GPU memory use.
#[derive(Parser)]
#[command(name = "tallow", version, after_help = EXIT_STATUS)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Print the result as one JSON object, with sizes in bytes
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

fn main() -> ExitCode {
    if let Some(compiled) = sim::burn::wrap_rustc() {
        return compiled.unwrap_or_else(|error| {
            Output::new(false).error(&error);
            Status::Failed.into()
        });
    }
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("warn")).init();
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return usage(&error),
    };
    let output = Output::new(cli.json);
    match cli.command.run(&output) {
        Ok(status) => status.into(),
        Err(error) => {
            output.error(&error);
            match error.is::<CallError>() {
                true => Status::Failed.into(),
                false => Status::BadInput.into(),
            }
        }
    }
}

/// Prints help, the version or a usage error. The last honours `--json` like any other error.
fn usage(error: &clap::Error) -> ExitCode {
    // The only failure is a closed pipe, and then nobody is listening.
    let _ = error.print();
    if !error.use_stderr() {
        return Status::Done.into();
    }
    let mut own_arguments = std::env::args_os().take_while(|argument| argument != "--");
    let json = own_arguments.any(|argument| argument == "--json");
    let message = error.to_string();
    let summary = message.split("\n\n").next().unwrap_or_default();
    Output::new(json).error_object(summary.trim_start_matches("error: "));
    Status::BadInput.into()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::Cli;

    #[test]
    fn arguments_are_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn every_command_shows_an_example() {
        for command in Cli::command().get_subcommands() {
            let help = command.get_after_help().map(ToString::to_string);
            let example = format!("tallow {}", command.get_name());
            assert!(
                command.is_hide_set() || help.is_some_and(|help| help.contains(&example)),
                "`{example} --help` has no example"
            );
        }
    }
}
