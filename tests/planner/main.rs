//! The planner, through its public interface.

mod cases;
mod properties;
