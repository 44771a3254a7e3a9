//! What `replay` reads: how a sandbox began, and each step that could change it, in order.
//!
//! Unlike the audit log it holds whole commands and files, so it is kept only for a while. A placeholder stands for
//! each secret that is known or recognised. It is a stored format, of JSON Lines. A recording that fails never fails its sandbox: it is cut, and
//! says so.

mod digests;
mod folder;
mod format;
pub mod placeholders;
mod writer;

pub use self::digests::{differences, digest_all_files, digest_changed_files};
pub use self::folder::{Recorder, Recordings};
pub use self::format::{FileDigests, RecordingHeader, Step, TimedStep};
