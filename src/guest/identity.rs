//! Acting as another user than the sandbox's own.
//!
//! A container or a virtual machine has all of its image's users. Any other sandbox has one, who owns every file, and there root is
//! emulated.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::{DumpableBehavior, Gid, Uid};

use crate::confine::seccomp;
use crate::jail::account::Account;
use crate::jail::prepare;
use crate::sys::{Credentials, RunAs};
use crate::wire::{Failure, FailureKind};

static HAS_ALL_USERS: AtomicBool = AtomicBool::new(false);

/// Records that this process has the right to become any user.
pub fn note_all_users() {
    HAS_ALL_USERS.store(true, Ordering::Relaxed);
}

pub fn has_all_users() -> bool {
    HAS_ALL_USERS.load(Ordering::Relaxed)
}

/// The user that a request names. The default is the sandbox's own.
#[derive(Default)]
pub struct Identity {
    pub run_as: Option<RunAs>,
    pub variables: Vec<(String, String)>,
}

impl Identity {
    /// `wanted` is `user` or `user:group`, by name or by number.
    pub fn find(wanted: Option<&str>) -> Result<Self, Failure> {
        let Some(wanted) = wanted else { return Ok(Self::default()) };
        let [passwd, group] = ["passwd", "group"].map(prepare::account_file);
        let account = Account::find(wanted, None, &passwd, &group).map_err(|error| {
            Failure::new(FailureKind::Invalid, format!("{error}. Name one of /etc/passwd"))
        })?;
        if account.uid == rustix::process::geteuid().as_raw() {
            Ok(Self::default())
        } else if has_all_users() {
            let credentials = Credentials {
                user: Uid::from_raw(account.uid),
                group: Gid::from_raw(account.gid),
                groups: account.groups.iter().copied().map(Gid::from_raw).collect(),
            };
            Ok(Self { run_as: Some(RunAs::User(credentials)), variables: account.variables().into() })
        } else if account.uid == 0 {
            let filter = seccomp::root_emulation().map_err(|error| Failure::io("root", error))?;
            // Root's own home may not be there.
            let variables = account.variables().into_iter().filter(|(name, _)| name != "HOME").collect();
            Ok(Self { run_as: Some(RunAs::Filtered(filter)), variables })
        } else {
            Err(Failure::new(
                FailureKind::Invalid,
                format!(
                    "this sandbox has only its own user and root, so nothing can act as {wanted:?}. For that, create one from an image, such as the template `base`, with the runtime `docker` or `firecracker`"
                ),
            ))
        }
    }

    /// Runs `work` with this user's rights to files, and only while it is being polled, so that no other request has them meanwhile.
    pub async fn during<T>(&self, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let Some(RunAs::User(other)) = &self.run_as else { return work.await };
        let failed = |error| Failure::io("cannot change user", error);
        let groups = rustix::process::getgroups().map_err(|error| failed(error.into()))?;
        let own = Credentials { user: rustix::process::geteuid(), group: rustix::process::getegid(), groups };
        let act = |credentials: &Credentials| {
            credentials.act()?;
            io::Result::Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
        };
        let mut work = std::pin::pin!(work);
        std::future::poll_fn(|context| {
            let polled = act(other).map(|()| work.as_mut().poll(context));
            act(&own).and(polled).unwrap_or_else(|error| Err(failed(error)).into())
        })
        .await
    }
}
