//! The workspace's two names inside a sandbox: its host path, and /workspace.

use std::path::Path;

use crate::api::{GuestPath, Result, WORKDIR};
use crate::guest_client::{self, GuestClient};
use crate::wire::{self, Area, Entry, EntryKind, Fetched, ImportMode, Piece, Reply, Request, Timestamp};

#[derive(Clone)]
pub enum Workdir {
    /// The workspace is only at /workspace.
    Plain,
    /// The workspace is mounted at this host path too.
    Mounted(String),
    /// This host path is a link to the workspace.
    Linked(String),
}

impl Workdir {
    /// Gives a guest whose runtime mounts nothing at the host path a link there, unless the image has a use for that path.
    pub async fn link(guest: &GuestClient, host_path: &Path) -> Result<Self> {
        let text = host_path.to_string_lossy();
        let entry = Entry {
            area: Area::System,
            path: text.trim_start_matches('/').into(),
            kind: EntryKind::Symlink(WORKDIR.into()),
            mode: 0o777,
            owner: None,
            modified: Timestamp::now(),
        };
        // The image may be read-only there, and the link may be from an earlier life. Only the outcome counts.
        guest.import(ImportMode::KeepExisting, |send| send(Piece::Entry(entry))).await.ok();
        let is_ours = async {
            let mut channel = guest.open(&Request::Fetch(vec![text.as_bytes().to_vec().into()])).await?;
            let reply = guest_client::next(&mut channel.rx).await?;
            Ok(
                matches!(reply, Reply::Fetched(Fetched::Leaf { target: Some(target), .. }) if target == WORKDIR.as_bytes()),
            )
        };
        // A folder above it may be closed to the user that commands run as.
        let (is_ours, is_folder) = tokio::try_join!(is_ours, guest.is_folder(&text))?;
        Ok(if is_ours && is_folder == Some(true) { Self::Linked(text.into()) } else { Self::Plain })
    }

    pub fn path(&self) -> &str {
        match self {
            Self::Plain => WORKDIR,
            Self::Mounted(path) | Self::Linked(path) => path,
        }
    }

    /// Has a command that starts in the workspace see it by its host path.
    pub fn enter(&self, command: &mut wire::Command) {
        let cwd =
            command.cwd.parse::<GuestPath>().ok().and_then(|cwd| cwd.replace_prefix(WORKDIR, self.path()));
        match (self, cwd) {
            (Self::Mounted(_), Some(cwd)) => command.cwd = cwd.to_string(),
            // A shell believes this for as long as it leads to the same folder.
            (Self::Linked(_), Some(cwd)) => command.env.insert(0, ("PWD".into(), cwd.to_string())),
            _ => {}
        }
    }
}
