//! The `tallow` program, run as a user runs it. One module a command.

mod cards;
mod conventions;
mod counts;
mod doctor;
mod footprint;
mod plan;
mod recording;
mod replay;
mod report;
mod run;
mod running;
mod sim;
mod sim_burn;
mod support;
