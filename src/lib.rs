//! Fumehood gives a coding agent a sandboxed computer of its own.
//!
//! This library is the inside of two programs, `fumehood` and its guest, and is not an interface for
//! others. `docs/architecture.md` is the map.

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
pub mod api;
#[cfg(feature = "host")]
pub mod daemon;
#[cfg(feature = "host")]
pub mod egress;
#[cfg(feature = "host")]
pub mod formats;
#[cfg(feature = "host")]
pub mod frontends;
#[cfg(feature = "host")]
pub mod gate;
#[cfg(feature = "host")]
pub mod image;
#[cfg(feature = "host")]
pub mod ingress;
#[cfg(feature = "host")]
pub mod install;
#[cfg(feature = "host")]
pub mod notify;
#[cfg(feature = "host")]
pub mod peer;
#[cfg(feature = "host")]
pub mod policy;
#[cfg(feature = "host")]
pub mod runtime;
#[cfg(feature = "host")]
pub mod service;
#[cfg(feature = "host")]
pub mod store;
#[cfg(feature = "host")]
pub mod terminal;
#[cfg(feature = "host")]
mod util;
#[cfg(feature = "host")]
pub mod workspace;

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
