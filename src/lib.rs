//! Fumehood gives a coding agent a sandboxed computer of its own.
//!
//! This library is the inside of two programs, `fumehood` and its guest, and is not an interface for
//! others. `docs/architecture.md` is the map.

// Much of what the Linux runtimes use is compiled everywhere.
#![cfg_attr(not(target_os = "linux"), allow(dead_code, unused_imports))]

pub mod wire;

#[cfg(target_os = "linux")]
pub mod confine;
#[cfg(target_os = "linux")]
pub mod disk;
#[cfg(target_os = "linux")]
pub mod guest;
#[cfg(target_os = "linux")]
pub mod jail;
#[cfg(target_os = "linux")]
pub mod sys;
#[cfg(target_os = "macos")]
#[path = "sys/macos.rs"]
pub mod sys;

#[cfg(feature = "host")]
mod agents;
#[cfg(feature = "host")]
mod api;
#[cfg(feature = "host")]
mod config;
#[cfg(feature = "host")]
pub mod daemon;
#[cfg(feature = "host")]
mod docker_api;
#[cfg(feature = "host")]
mod egress;
#[cfg(feature = "host")]
mod formats;
#[cfg(feature = "host")]
pub mod frontends;
#[cfg(feature = "host")]
mod gate;
#[cfg(feature = "host")]
mod guest_client;
#[cfg(feature = "host")]
pub mod image;
#[cfg(feature = "host")]
mod ingress;
#[cfg(feature = "host")]
pub mod install;
#[cfg(feature = "host")]
mod manager;
#[cfg(feature = "host")]
mod notify;
#[cfg(feature = "host")]
mod ops;
#[cfg(feature = "host")]
mod peer;
#[cfg(feature = "host")]
pub mod policy;
#[cfg(feature = "host")]
mod replay;
#[cfg(feature = "host")]
mod runtime;
#[cfg(feature = "host")]
mod sandbox;
#[cfg(feature = "host")]
mod snapshots;
#[cfg(feature = "host")]
mod store;
#[cfg(feature = "host")]
mod templates;
#[cfg(feature = "host")]
mod terminal;
#[cfg(feature = "host")]
mod util;
#[cfg(feature = "host")]
mod working_copy;
#[cfg(feature = "host")]
mod workspace;

#[cfg(test)]
mod fuzz;
#[cfg(test)]
use fuzz::seeded;

/// Asserts that what a release has stored is read whole.
#[cfg(test)]
#[track_caller]
fn assert_opens<T: serde::Serialize + serde::de::DeserializeOwned>(stored: &str) {
    let read = serde_json::to_value(serde_json::from_str::<T>(stored).unwrap()).unwrap();
    assert_eq!(read, serde_json::from_str::<serde_json::Value>(stored).unwrap());
}
