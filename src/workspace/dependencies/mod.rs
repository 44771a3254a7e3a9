//! The dependency folders and build output that git ignores, and that a `host` sandbox needs.
//!
//! They are listed and not read, since they may be ten times the size of the source. They are no part of a
//! sandbox's base, so they never come back as changes.

mod find;
mod inlined;
mod listing;
mod set;
mod uv;

pub(super) use self::find::paths;
pub use self::listing::Listings;
pub use self::set::Dependencies;
pub use self::uv::UvInstall;
