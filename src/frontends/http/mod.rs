//! The front ends that speak HTTP: MCP, the REST API and the console, behind one set of middleware.
//!
//! A request is logged, checked for its Host and Origin, and admitted by its token, in that order.

mod admit;
mod auth;
mod body;
pub mod console;
mod drain;
mod guard;
mod listen;
mod mcp;
mod observe;
mod rate_limit;
mod reply;
pub mod rest;
mod router;
mod serve;
mod server;
mod tenants;
mod traces;

pub use self::serve::{Folders, Listening, Options, serve};
