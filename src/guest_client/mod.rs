//! Talks to one guest, which may lie, stall or vanish. Every wait has an end, and every answer has a cap.

mod client;
mod connection;
mod replies;

pub use self::client::{GuestClient, MAX_LISTED_PORTS, PathContent};
pub use self::replies::REPLY_TIMEOUT;
pub use self::replies::{next, protocol_error, receive, with_timeout};
