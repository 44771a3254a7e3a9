//! Turns a template's name into an image that a runtime can start: it finds, pulls, builds and installs images.
//!
//! It starts no sandbox. A template's own set-up commands run in `manager`.

pub mod build;
pub mod images;
pub mod jobs;
pub mod project_files;
pub mod resolve;
mod spec;

pub use self::images::Images;
pub use self::jobs::SharedJobs;
pub use self::project_files::DevContainerTemplate;
pub use self::spec::ResolvedSpec;
