//! A host folder as a tree for a sandbox, and the checked way back for what the sandbox changes.
//!
//! The host folder is opened by directory handle, and no link in it is followed. Only `apply`, `commits` and `transfer`
//! write there. The host's git never reads a guest's files as settings, and runs no hook. Only `commits` runs the user's filters.

mod applied_work;
pub mod apply;
mod attributes;
mod blob;
mod change;
pub mod commits;
pub mod committed;
mod dependencies;
mod dependency_kind;
pub mod diff;
mod file_attributes;
mod filter;
mod flags;
mod git;
mod git_config;
mod history;
mod host;
mod host_file;
mod ignore_file;
mod layered_base;
mod layers;
mod lfs;
mod line_diff;
mod lost_lines;
mod manifests;
mod materialize;
mod mentions;
mod merge;
mod mirror;
mod names;
mod objects;
pub mod remotes;
mod scan;
mod scratch_repository;
mod scripts;
mod source;
mod subfolder;
pub mod text;
pub mod transfer;
mod tree;
mod user_edits;
mod view;
mod watch;
pub mod worktree;

pub use self::applied_work::{AppliedWork, UnmergedWork};
pub use self::blob::{Blob, BlobWriter};
pub use self::change::{Change, digest};
pub use self::dependencies::{Dependencies, UvInstall};
pub use self::flags::{Inspector, Reviewed};
pub use self::history::WorkspaceCopy;
pub use self::host_file::MAX_DEPTH;
pub use self::layered_base::BaseLayers;
pub use self::layers::Layers;
pub use self::materialize::{FileAccess, Materialized};
pub use self::merge::{merge, merge_text};
pub use self::mirror::{LayerContents, Mirror, Mirrors};
pub use self::names::is_plain_name;
pub use self::objects::Withheld;
pub use self::source::Source;
pub use self::tree::{Differences, Edit, Leaf, Node, Tree, is_same};
pub use self::user_edits::UserEdits;
pub use self::view::{IgnoreMatcher, View};
pub use crate::api::note_about_paths;
