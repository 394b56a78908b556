//! The scheduler, the step loop and bootstrap, through the public API.

mod arrays;
mod bootstrap;
mod faults;
mod modes;
mod queue;
mod rig;
mod scenarios;
mod seams;
mod simulation;
mod worker;
