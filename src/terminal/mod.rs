//! Makes what a sandbox writes to its terminal fit for a model, or for the user's own terminal.

mod filter;
mod plain;

pub use self::filter::Filter;
pub use self::plain::plain;
