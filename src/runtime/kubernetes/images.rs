//! Rewrites an image for a pod, and pushes it to where the nodes can pull it.
//!
//! A restricted pod has no root. So each layer is written anew with one owner, who is the pod's user, and one more
//! layer holds the guest. Pods name the result by its digest.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::{Arc, LazyLock, Mutex};

use tar::EntryType;

use crate::api::{Digest, ImageRef, Result};
use crate::gate::RequestContext;
use crate::image::layer::{self, Entry, Kind};
use crate::image::push::{CompressedLayer, PushTarget};
use crate::image::{Image, ProgressMeter};
use crate::runtime::guest_layer::{self, header};
use crate::util::{blocking, lock};
use crate::wire::pod::USER;

/// The guest's layer. `/` stays root's whatever a layer says, so the guest could not add these folders to an image that
/// lacks them.
static GUEST_LAYER: LazyLock<(Vec<u8>, Digest)> = LazyLock::new(|| {
    guest_layer::build(USER, &[("/etc", 0o755), ("/home", 0o755), ("/root", 0o700), ("/var", 0o755)])
});

/// The digest that each repository is known to have for each image.
pub type Pushed = Arc<Mutex<HashMap<(String, Digest), Digest>>>;

/// The images that one caller has in the cluster's registry.
pub struct PodImages {
    context: RequestContext,
    repository: ImageRef,
    pushed: Pushed,
}

impl PodImages {
    pub fn new(context: RequestContext, repository: ImageRef, pushed: Pushed) -> Self {
        Self { context, repository, pushed }
    }

    pub fn name(&self) -> String {
        format!("{}/{}", self.repository.registry(), self.repository.repository())
    }

    /// Returns the reference that a pod uses for the image, if the image has been pushed with this build's guest.
    pub async fn find(&self, image: &Digest) -> Result<Option<String>> {
        let mut found = lock(&self.pushed).get(&(self.name(), image.clone())).cloned();
        if found.is_none() {
            found = self.push_target(image).await?.find().await?;
            if let Some(digest) = &found {
                self.remember(image, digest);
            }
        }
        Ok(found.map(|digest| format!("{}@{digest}", self.name())))
    }

    /// Forgets that the image was pushed, so that the registry is asked again the next time.
    pub fn invalidate(&self, image: &Digest) {
        lock(&self.pushed).remove(&(self.name(), image.clone()));
    }

    pub async fn push(&self, image: Arc<Image>, meter: &ProgressMeter) -> Result<()> {
        let push_target = self.push_target(&image.id).await?;
        let id = image.id.clone();
        let own_meter = meter.clone();
        meter.begin("making the image fit for a pod", image.size());
        let (_scratch, layers) = blocking(move || {
            let scratch = image.library.scratch()?;
            let pack = |(number, layer): (usize, Option<&Digest>)| {
                CompressedLayer::pack(&scratch.path.join(number.to_string()), |to| match layer {
                    Some(layer) => chown_layer(own_meter.reader(File::open(image.library.layer(layer))?), to),
                    None => to.write_all(&GUEST_LAYER.0),
                })
            };
            let layers: io::Result<Vec<_>> =
                image.layers.iter().map(Some).chain([None]).enumerate().map(pack).collect();
            Ok((scratch, layers.map_err(|error| image.library.failed(error))?))
        })
        .await?;
        push_target.push(&layers, meter).await.map(|digest| self.remember(&id, &digest))
    }

    async fn push_target(&self, image: &Digest) -> Result<PushTarget> {
        PushTarget::connect(
            &self.context,
            &self.repository,
            format!("{:.32}-{:.16}", image.hex(), GUEST_LAYER.1.hex()),
        )
        .await
    }

    fn remember(&self, image: &Digest, pushed: &Digest) {
        lock(&self.pushed).insert((self.name(), image.clone()), pushed.clone());
    }
}

/// Rewrites a layer with the pod's user as the owner of everything. Devices and set-id bits are left out.
fn chown_layer(layer: impl Read, to: impl Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(to);
    layer::walk(layer, |Entry { path, kind, mode, modified, size, content, .. }| {
        let header = |kind, size, mode| {
            let mut header = header(size, mode, USER);
            header.set_entry_type(kind);
            header.set_mtime(modified);
            header
        };
        let mode = mode & 0o1777;
        let mut marker = header(EntryType::Regular, 0, 0o600);
        match kind {
            Kind::Special => Ok(()),
            Kind::Folder if path.as_os_str().is_empty() => Ok(()),
            // Root could have written in any folder.
            Kind::Folder => {
                archive.append_data(&mut header(EntryType::Directory, 0, mode | 0o700), path, io::empty())
            }
            Kind::File => archive.append_data(&mut header(EntryType::Regular, size, mode), path, content),
            Kind::Symlink(target) => {
                archive.append_link(&mut header(EntryType::Symlink, 0, mode), path, target)
            }
            Kind::HardLink(target) => {
                archive.append_link(&mut header(EntryType::Link, 0, mode), path, target)
            }
            Kind::Opaque => archive.append_data(&mut marker, path.join(".wh..wh..opq"), io::empty()),
            Kind::Whiteout => {
                let name =
                    [".wh.".as_ref(), path.file_name().unwrap_or_default()].join(std::ffi::OsStr::new(""));
                archive.append_data(&mut marker, path.with_file_name(name), io::empty())
            }
        }
    })?;
    archive.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layer_means_the_same_with_one_owner() {
        let original = layer::raw_archive(&[
            ("./", EntryType::Directory, ""),
            ("bin", EntryType::Directory, ""),
            ("bin/su", EntryType::Regular, "program"),
            ("bin/too", EntryType::Link, "bin/su"),
            ("sbin", EntryType::Symlink, "../bin"),
            ("bin/.wh.old", EntryType::Regular, ""),
            ("opt/.wh..wh..opq", EntryType::Regular, ""),
            ("null", EntryType::Char, ""),
        ]);
        let mut given = Vec::new();
        let mut seen = Vec::new();
        chown_layer(&original[..], &mut given).unwrap();
        let note = |Entry { path, kind, mode, owner, content, .. }: Entry<'_>| {
            assert_eq!(owner, (USER, USER));
            seen.push(format!("{} {kind:?} {mode:o} {}", path.display(), io::read_to_string(content)?));
            Ok(())
        };
        layer::walk(&given[..], note).unwrap();
        let expected = [
            "bin Folder 755 ",
            "bin/su File 555 program",
            "bin/too HardLink(\"bin/su\") 555 ",
            "sbin Symlink(\"../bin\") 555 ",
            "bin/old Whiteout 600 ",
            "opt Opaque 600 ",
        ];
        assert_eq!(seen, expected);
    }
}
