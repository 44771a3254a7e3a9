//! The user that one thread acts as.

use rustix::io::Result;
use rustix::process::{Gid, Uid};
use rustix::thread::{CapabilitySet, CapabilitySets};

#[derive(Clone)]
pub struct Credentials {
    pub user: Uid,
    pub group: Gid,
    pub groups: Vec<Gid>,
}

impl Credentials {
    /// Makes these the thread's effective ids, by its permitted capabilities, which stay. This does not allocate.
    pub fn act(&self) -> Result<()> {
        raise()?;
        rustix::thread::set_thread_groups(&self.groups)?;
        rustix::thread::set_thread_res_gid(None, self.group, None)?;
        rustix::thread::set_thread_res_uid(None, self.user, None)?;
        if self.user.is_root() { raise() } else { set_effective(|_| CapabilitySet::empty()) }
    }

    /// Makes these all of the thread's ids, for the program that it is about to run. This does not allocate.
    pub fn assume(&self) -> Result<()> {
        self.act()?;
        rustix::thread::set_thread_res_gid(self.group, self.group, self.group)?;
        rustix::thread::set_thread_res_uid(self.user, self.user, self.user)
    }
}

fn raise() -> Result<()> {
    set_effective(|sets| sets.permitted)
}

fn set_effective(choose: fn(&CapabilitySets) -> CapabilitySet) -> Result<()> {
    let sets = rustix::thread::capabilities(None)?;
    rustix::thread::set_capabilities(None, CapabilitySets { effective: choose(&sets), ..sets })
}
