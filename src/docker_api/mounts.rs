//! Reads a container's bind mounts and volumes.

use bollard::models::{ContainerCreateBody, HostConfig, MountType};

use crate::api::{Error, GuestPath, Result, abridged, random_secret};

const MAX_MOUNTS: usize = 32;

#[derive(Debug, Clone, PartialEq)]
pub struct Mount {
    pub source: Source,
    pub target: GuestPath,
    pub is_read_only: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Source {
    /// A path in the sandbox. With `is_made`, a folder is made there if nothing is.
    Path {
        path: GuestPath,
        is_made: bool,
    },
    Volume {
        name: String,
        kind: VolumeKind,
    },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum VolumeKind {
    Named,
    /// It was made for this container.
    Anonymous,
    /// It stands for a tmpfs, so it is empty at each start, and goes with the container.
    Temporary,
}

impl Source {
    fn named(name: &str) -> Self {
        Self::Volume { name: name.into(), kind: VolumeKind::Named }
    }

    fn unnamed(kind: VolumeKind) -> Result<Self> {
        Ok(Self::Volume { name: random_secret()?, kind })
    }
}

impl Mount {
    pub fn volume(&self) -> Option<(&str, VolumeKind)> {
        if let Source::Volume { name, kind } = &self.source { Some((name, *kind)) } else { None }
    }
}

/// Returns the mounts, each after those above it.
pub fn parse(config: &ContainerCreateBody, host: &HostConfig) -> Result<Vec<Mount>> {
    let mut mounts = host.binds.iter().flatten().map(|bind| of_bind(bind)).collect::<Result<Vec<_>>>()?;
    for mount in host.mounts.iter().flatten() {
        let name = mount.source.as_deref().unwrap_or_default();
        let has_subpath = mount
            .volume_options
            .as_ref()
            .and_then(|options| options.subpath.as_deref())
            .is_some_and(|path| !path.is_empty());
        let source = match mount.typ {
            Some(MountType::BIND) => {
                let is_made = mount
                    .bind_options
                    .as_ref()
                    .is_some_and(|options| options.create_mountpoint == Some(true));
                Source::Path { path: own_path(name)?, is_made }
            }
            Some(MountType::TMPFS) => Source::unnamed(VolumeKind::Temporary)?,
            Some(MountType::VOLUME) | None if name.is_empty() => Source::unnamed(VolumeKind::Anonymous)?,
            Some(MountType::VOLUME) | None if !has_subpath => Source::named(name),
            _ => return Err(Error::denied("a mount is a bind, a whole volume or a tmpfs. Use one of those")),
        };
        let target = absolute(mount.target.as_deref().unwrap_or_default())?;
        mounts.push(Mount { source, target, is_read_only: mount.read_only == Some(true) });
    }
    add_unnamed(&mut mounts, host.tmpfs.iter().flat_map(|folders| folders.keys()), VolumeKind::Temporary)?;
    add_unnamed(&mut mounts, config.volumes.iter().flatten(), VolumeKind::Anonymous).map(|()| mounts)
}

/// Adds a new volume at each target that has no mount, and keeps the order.
pub fn add_unnamed<'a>(
    mounts: &mut Vec<Mount>,
    targets: impl Iterator<Item = &'a String>,
    kind: VolumeKind,
) -> Result<()> {
    for target in targets.take(MAX_MOUNTS + 1) {
        let target = absolute(target)?;
        if mounts.iter().all(|mount| mount.target != target) {
            mounts.push(Mount { source: Source::unnamed(kind)?, target, is_read_only: false });
        }
    }
    if mounts.len() > MAX_MOUNTS {
        return Err(Error::limit(format!(
            "a container has at most {MAX_MOUNTS} mounts. Mount a folder above some"
        )));
    }
    mounts.sort_by_key(|mount| mount.target.len());
    Ok(())
}

fn of_bind(bind: &str) -> Result<Mount> {
    let (source, target, options) = match bind.split(':').collect::<Vec<_>>()[..] {
        [target] => (Source::unnamed(VolumeKind::Anonymous)?, target, ""),
        [source, target, ref options @ ..] if options.len() <= 1 => {
            let source = match source.starts_with('/') {
                true => Source::Path { path: own_path(source)?, is_made: true },
                false => Source::named(source),
            };
            (source, target, options.first().copied().unwrap_or_default())
        }
        _ => {
            return Err(Error::invalid(format!(
                "{:?} is not SOURCE:TARGET or SOURCE:TARGET:OPTIONS",
                abridged(bind, 200)
            )));
        }
    };
    Ok(Mount {
        source,
        target: absolute(target)?,
        is_read_only: options.split(',').any(|option| option == "ro"),
    })
}

pub fn absolute(text: &str) -> Result<GuestPath> {
    let path = text.parse().ok().filter(|_| text.starts_with('/'));
    path.ok_or_else(|| Error::invalid(format!("{:?} is not an absolute path", abridged(text, 200))))
}

/// Whatever the path, it leads only to what the sandbox sees. These would mislead a program that expects a machine's.
fn own_path(text: &str) -> Result<GuestPath> {
    let path = absolute(text)?;
    if path.ends_with("/docker.sock") || matches!(path.split('/').nth(1), Some("" | "proc" | "sys" | "dev")) {
        return Err(Error::denied(format!(
            "{path} cannot be mounted: a container gets only the sandbox's own files. For an engine's socket, use the template `docker`"
        )));
    }
    Ok(path)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_spelling_mounts_a_machines_folder_or_a_relative_path(bind in r"((/|/\.\.|/proc|/a|a|~|/docker\.sock){0,3}:){1,2}(ro|/b)?") {
            if let Ok(Mount { source, target, .. }) = of_bind(&bind) {
                prop_assert!(target.starts_with('/') && !target.contains("/../"));
                if let Source::Path { path, .. } = source {
                    let path = std::path::Path::new(&*path);
                    prop_assert!(path.is_absolute() && path.parent().is_some() && !path.starts_with("/proc") && !path.ends_with("docker.sock"));
                }
            }
        }
    }
}
