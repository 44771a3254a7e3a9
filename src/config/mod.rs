//! Reads the files that a policy is made from, and keeps which projects' files the user trusts.
//!
//! It decides nothing: what the files mean is up to `policy`.

pub mod files;
pub mod grants;
mod trust;

pub use self::files::ConfigFiles;
pub use self::trust::TrustedProjects;
