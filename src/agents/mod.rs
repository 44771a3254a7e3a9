//! Turns an agent's data file, and the user's own set-up of that agent, into what a sandbox needs to run it.
//!
//! This runs in the client. No code here names an agent, and no secret goes into a file or a variable for the sandbox.

mod file;
mod home;
mod launch;
mod login;
mod models;
mod secrets;
mod settings;

pub use self::file::BUILT_IN;
pub use self::launch::{Launch, LaunchOptions, LoginChoice};
pub use self::login::{KeptLogin, LoginFiles};
