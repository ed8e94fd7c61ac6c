//! The `tallow` program, run as a user runs it. One module a command.

mod cards;
mod conventions;
mod plan;
mod run;
mod sim;
mod support;
