//! What a host file has besides its content: its owner, its group, its mode and its extended attributes. On Linux
//! those hold its access control list. A file that takes another's place gets all of them, so that no more
//! people can read it than before.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use cap_std::fs::Dir;
use rustix::fs::{Gid, Mode, Uid, XattrFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::host;

/// These attributes vouch for the old content, or would give the new content privileges.
const CONTENT_ATTRIBUTES: [&str; 3] = ["security.capability", "security.ima", "security.evm"];
const ACL_PREFIX: &str = "system.posix_acl_";

/// The attributes of one file or folder. This type is part of a stored format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Attributes {
    user: u32,
    group: u32,
    pub mode: u32,
    extended: BTreeMap<String, Vec<u8>>,
    /// On macOS, the access control list as text.
    #[serde(default)]
    macos_acl: Option<Vec<u8>>,
    /// Only a file with several names has this.
    #[serde(default)]
    pub shared_inode: Option<Inode>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Inode {
    device: u64,
    pub number: u64,
}

impl Inode {
    pub fn of(metadata: &std::fs::Metadata) -> Self {
        Self { device: metadata.dev(), number: metadata.ino() }
    }
}

impl Attributes {
    /// Reads the attributes of a file or a folder. A link has none.
    pub fn at(folder: &Dir, name: &OsStr) -> io::Result<Option<Self>> {
        match folder.symlink_metadata(name)? {
            found if found.is_file() => Self::of(host::open_regular(folder, name)?.0).map(Some),
            found if found.is_dir() => {
                Self::of(host::readable(host::descend(folder, name.as_ref())?)?).map(Some)
            }
            _ => Ok(None),
        }
    }

    fn of(file: impl AsFd) -> io::Result<Self> {
        let metadata = File::from(file.as_fd().try_clone_to_owned()?).metadata()?;
        let mut extended = BTreeMap::new();
        let names = match read_sized(rustix::fs::flistxattr_query(&file), |buffer| {
            rustix::fs::flistxattr(&file, buffer)
        }) {
            Err(Errno::NOTSUP) => Vec::new(),
            names => names?,
        };
        for name in names.split(|&byte| byte == 0).filter_map(|name| str::from_utf8(name).ok()) {
            if !name.is_empty() && !CONTENT_ATTRIBUTES.contains(&name) {
                let size = rustix::fs::fgetxattr_query(&file, name);
                extended.insert(
                    name.into(),
                    read_sized(size, |buffer| rustix::fs::fgetxattr(&file, name, buffer))?,
                );
            }
        }
        #[cfg(target_os = "macos")]
        let macos_acl = crate::sys::access_control_list(&file)?;
        #[cfg(not(target_os = "macos"))]
        let macos_acl = None;
        let shared_inode = (metadata.is_file() && metadata.nlink() > 1).then(|| Inode::of(&metadata));
        Ok(Self {
            user: metadata.uid(),
            group: metadata.gid(),
            mode: metadata.mode() & 0o7777,
            extended,
            macos_acl,
            shared_inode,
        })
    }

    /// Gives these attributes to a file. The caller then sets the mode, since most attributes can only be set on a file
    /// that may be written.
    pub fn give_to(&self, file: impl AsFd) -> io::Result<()> {
        let present = Self::of(&file)?;
        rustix::fs::fchmod(&file, Mode::RWXU)?;
        if (present.user, present.group) != (self.user, self.group) {
            rustix::fs::fchown(&file, Some(Uid::from_raw(self.user)), Some(Gid::from_raw(self.group)))?;
        }
        let inherited = present.extended.keys().filter(|name| name.starts_with(ACL_PREFIX));
        for name in inherited.filter(|name| !self.extended.contains_key(*name)) {
            rustix::fs::fremovexattr(&file, name)?;
        }
        // An access control list comes last, since it sets the mode too.
        let mut wanted = Vec::from_iter(&self.extended);
        wanted.sort_by_key(|(name, _)| name.starts_with(ACL_PREFIX));
        for (name, value) in wanted {
            if name.starts_with(ACL_PREFIX) || present.extended.get(name) != Some(value) {
                rustix::fs::fsetxattr(&file, name, value, XattrFlags::empty())?;
            }
        }
        #[cfg(target_os = "macos")]
        if present.macos_acl != self.macos_acl {
            crate::sys::set_access_control_list(&file, self.macos_acl.as_deref())?;
        }
        Ok(())
    }
}

fn read_sized(
    size: Result<usize, Errno>,
    call: impl Fn(&mut [u8]) -> Result<usize, Errno>,
) -> Result<Vec<u8>, Errno> {
    let mut buffer = vec![0; size?];
    let length = call(&mut buffer)?;
    buffer.truncate(length);
    Ok(buffer)
}
