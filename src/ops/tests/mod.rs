//! Runs the daemon's components in process, on fake machines and with paused time.

mod fake;
mod hostile_guest;
mod life_cycle;
