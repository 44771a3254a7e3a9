//! `fumehood replay`: a sandbox's recorded steps again, in a fresh one from the same beginning.
//!
//! It runs under today's policy. No grant counts in it and nobody is asked, so it repeats no approved act.
//! Nothing else that may change something outside is sent either.

mod load;
pub mod run;
mod steps;
