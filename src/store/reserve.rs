//! Room that is held back on the state folder's disk, so that a full disk can still be tidied up.
//!
//! The reserve is one preallocated file. Some of it is lent for a call or a stop, and whatever is left over is taken
//! back afterwards. The file holds no data, so a crash can leave it at any length.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::fs::{FallocateFlags, StatVfs};

use crate::util::lock;

const NAME: &str = "reserve";
/// The size of the reserve. This and the other amounts are in the disk's [`unit_of_room`].
const SIZE: u64 = 64;
/// The room that a call or a stop is given, if the reserve has that much for it.
const LOAN: u64 = 16;
/// The room that stays free between loans, for the audit log and for an agent that deletes files.
const LEFT_FREE: u64 = 2;
/// How often a little room is offered to a command that is filling the disk. Its shim measures it after the first
/// offer at the latest, and kills it after the second.
const OFFERS: usize = 3;
/// How long each offer stands, which is longer than a shim takes between two checks.
const OFFER_DURATION: Duration = Duration::from_millis(300);

/// What the room is for. No borrower gets the part of the reserve that is held for the later ones.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Borrower {
    Agent,
    /// An agent's `destroy`, which frees room in the end.
    AgentsRemoval,
    /// The stop of a sandbox that is idle or whose client has gone.
    Stop,
    /// The user's calls, and the daemon's start and shutdown.
    User,
}

impl Borrower {
    /// Returns the part of the reserve that this borrower never gets.
    fn floor(self) -> u64 {
        match self {
            Self::Agent => 48,
            Self::AgentsRemoval => 32,
            Self::Stop => 16,
            Self::User => 0,
        }
    }

    /// Returns the free room that this borrower works in.
    fn wanted(self) -> u64 {
        if self == Self::Agent { LEFT_FREE } else { LOAN }
    }
}

pub struct Reserve {
    file: File,
    unit: u64,
    /// The file's length in bytes.
    held: AtomicU64,
    /// The loans that have yet to end.
    loans: AtomicUsize,
    /// It is held while the file grows or shrinks.
    resizing: Mutex<()>,
}

/// Keeps room free until it is dropped.
pub struct Loan(Arc<Reserve>);

/// The room that a borrower has.
#[must_use]
pub enum Room {
    /// The disk has enough without the reserve.
    Plenty,
    /// The disk is full, and the borrower has what the reserve could give it.
    Lent(#[expect(dead_code, reason = "it acts when it is dropped")] Loan),
    /// The disk is full, and the reserve has nothing more for this borrower.
    Exhausted,
}

impl Reserve {
    /// Opens the reserve of a state folder that the caller has locked. It allocates nothing.
    pub fn open(state: &Path) -> io::Result<Arc<Self>> {
        let file = File::options().write(true).create(true).truncate(false).open(state.join(NAME))?;
        let metadata = file.metadata()?;
        // A copy of the state folder may have a hole in place of the allocation.
        let held = if metadata.blocks() * 512 < metadata.len() {
            file.set_len(0).map(|()| 0)?
        } else {
            metadata.len()
        };
        let unit = unit_of_room(&rustix::fs::fstatvfs(&file)?);
        Ok(Arc::new(Self { file, unit, held: held.into(), loans: 0.into(), resizing: Mutex::default() }))
    }

    /// Returns whether the disk lacks the room for anything new. Room that is out on loan does not count.
    pub fn is_disk_full(&self) -> bool {
        let is_full = || !self.has_plenty(self.free(), Borrower::Agent);
        // Room that is being allocated is neither free nor held, so a disk that looks full is looked at again.
        is_full() && {
            let _no_resizer = lock(&self.resizing);
            is_full()
        }
    }

    /// Makes room for a borrower. On a disk that has room, this costs one `statvfs`.
    pub async fn borrow(self: &Arc<Self>, borrower: Borrower) -> Room {
        if self.has_plenty(self.free(), borrower) {
            return Room::Plenty;
        }
        let loan = Loan::new(self);
        // A command that is filling the disk would take the whole loan at once. So it is first given just enough to be
        // caught by.
        for _ in 0..OFFERS {
            if self.free() >= self.unit || !self.release(borrower, LEFT_FREE) {
                break;
            }
            tokio::time::sleep(OFFER_DURATION).await;
        }
        self.lend(borrower, loan)
    }

    /// Makes room for the daemon's start, when no sandbox runs that could take it.
    pub fn borrow_for_start(self: &Arc<Self>) -> Room {
        if self.has_plenty(self.free(), Borrower::User) {
            Room::Plenty
        } else {
            self.lend(Borrower::User, Loan::new(self))
        }
    }

    /// Has the reserve grow in the background, as far as there is room.
    pub fn refill(self: &Arc<Self>) {
        if self.held() < SIZE * self.unit {
            let this = self.clone();
            tokio::task::spawn_blocking(move || this.grow());
        }
    }

    fn lend(&self, borrower: Borrower, loan: Loan) -> Room {
        self.release(borrower, borrower.wanted());
        if self.is_within_share(self.free(), borrower) { Room::Lent(loan) } else { Room::Exhausted }
    }

    fn has_plenty(&self, free: u64, borrower: Borrower) -> bool {
        free >= borrower.wanted() * self.unit && free + self.held() >= (SIZE + LEFT_FREE / 2) * self.unit
    }

    /// Room that is free only because another borrower has it on loan is no part of this one's share.
    fn is_within_share(&self, free: u64, borrower: Borrower) -> bool {
        free > 0 && free + self.held() > borrower.floor() * self.unit
    }

    /// Shrinks the file until this many units are free, as far as the borrower may. Returns whether it shrank.
    fn release(&self, borrower: Borrower, units: u64) -> bool {
        let _only_resizer = lock(&self.resizing);
        let held = self.held();
        let spare = held.saturating_sub(borrower.floor() * self.unit);
        // Nothing is held behind the user's part, so one loan never takes all of it.
        let spare = if borrower == Borrower::User { spare / 2 } else { spare };
        let released = (units * self.unit).saturating_sub(self.free()).min(spare);
        let has_shrunk = released > 0 && self.file.set_len(held - released).is_ok();
        self.note_length();
        has_shrunk
    }

    fn grow(&self) {
        let _only_resizer = lock(&self.resizing);
        let held = self.held();
        let left_free = if self.loans.load(Ordering::SeqCst) > 0 { LOAN } else { LEFT_FREE };
        let added =
            self.free().saturating_sub(left_free * self.unit).min((SIZE * self.unit).saturating_sub(held));
        if added > 0 {
            // Another program may have taken the room meanwhile, and some file systems cannot allocate ahead. The daemon
            // then works with a smaller reserve, or with none.
            rustix::fs::fallocate(&self.file, FallocateFlags::empty(), held, added).ok();
            self.note_length();
        }
    }

    fn note_length(&self) {
        if let Ok(metadata) = self.file.metadata() {
            self.held.store(metadata.len(), Ordering::SeqCst);
        }
    }

    fn held(&self) -> u64 {
        self.held.load(Ordering::SeqCst)
    }

    /// Returns the bytes that an ordinary user may still write. A disk that cannot tell is taken to have room.
    fn free(&self) -> u64 {
        let status = rustix::fs::fstatvfs(&self.file).ok();
        status.map_or(u64::MAX, |status| status.f_bavail.saturating_mul(status.f_frsize)).min(u64::MAX / 2)
    }
}

/// Returns the bytes in which the last room on a disk is counted: 1 MiB, or less on a disk of under 256 MiB.
fn unit_of_room(status: &StatVfs) -> u64 {
    (status.f_blocks.saturating_mul(status.f_frsize) / 256).min(1 << 20)
}

impl Loan {
    fn new(reserve: &Arc<Reserve>) -> Self {
        reserve.loans.fetch_add(1, Ordering::SeqCst);
        Self(reserve.clone())
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.loans.fetch_sub(1, Ordering::SeqCst);
        self.0.refill();
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use crate::disk::quota;

    /// The shim exists only on Linux, so it has figures of its own.
    #[test]
    fn a_shim_catches_a_sandbox_that_takes_a_loan() {
        const { assert!(LOAN < quota::NEARLY_FULL_UNITS) };
        assert!(OFFER_DURATION > quota::CHECK_INTERVAL);
        let mut status = rustix::fs::statvfs("/").unwrap();
        for blocks in [0, 6000, 1 << 30] {
            status.f_blocks = blocks;
            assert_eq!(unit_of_room(&status), quota::unit_of_room(&status));
        }
    }
}
