//! Lets a sandbox's git reach the project's SSH remotes, while the user's key stays on the host.
//!
//! The sandbox's git is told to speak HTTP to the proxy in place of SSH. Each request is then inspected and admitted as
//! it would be over HTTPS, and the host's ssh carries it to the server. A request only chooses among the host's remotes
//! and git's two commands: no text of the sandbox's ever reaches ssh's arguments or variables.
//!
//! - `remotes` has the remotes that one sandbox may use, among which the proxy's `ssh_router` chooses.
//! - `bridge` carries an admitted request over a `session`, which is one run of `program` to a `url`.

pub mod bridge;
pub mod program;
pub mod remotes;
pub mod service;
mod session;
mod url;
