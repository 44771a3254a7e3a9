//! Making an image fit for a pod, and putting it where the nodes can pull it.
//!
//! A restricted pod has no root. So each layer is written anew with one owner, who is the pod's user, and one more
//! holds the guest. Pods name the result by its digest.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::{Arc, LazyLock, Mutex};

use tar::EntryType;

use crate::api::{Digest, ImageRef, Result};
use crate::gate::Asker;
use crate::image::depot::{Depot, Parcel};
use crate::image::layer::{self, Entry, Kind};
use crate::image::{Image, Meter};
use crate::runtime::top_layer::{self, header};
use crate::util::{blocking, lock};
use crate::wire::pod::USER;

/// `/` stays root's whatever a layer says, so the agent could not add these to an image that lacks them.
static TOP: LazyLock<(Vec<u8>, Digest)> = LazyLock::new(|| {
    top_layer::of(USER, &[("/etc", 0o755), ("/home", 0o755), ("/root", 0o700), ("/var", 0o755)])
});

/// What each repository is known to have for each image.
pub type Pushed = Arc<Mutex<HashMap<(String, Digest), Digest>>>;

pub struct Shelf {
    asker: Asker,
    repository: ImageRef,
    pushed: Pushed,
}

impl Shelf {
    pub fn new(asker: Asker, repository: ImageRef, pushed: Pushed) -> Self {
        Self { asker, repository, pushed }
    }

    pub fn name(&self) -> String {
        format!("{}/{}", self.repository.registry(), self.repository.repository())
    }

    /// What a pod calls the image, if it has been pushed with this build's guest.
    pub async fn find(&self, image: &Digest) -> Result<Option<String>> {
        let mut found = lock(&self.pushed).get(&(self.name(), image.clone())).cloned();
        if found.is_none() {
            found = self.depot(image).await?.find().await?.inspect(|digest| self.note(image, digest));
        }
        Ok(found.map(|digest| format!("{}@{digest}", self.name())))
    }

    /// The registry is asked again the next time.
    pub fn doubt(&self, image: &Digest) {
        lock(&self.pushed).remove(&(self.name(), image.clone()));
    }

    pub async fn push(&self, image: Arc<Image>, meter: &Meter) -> Result<()> {
        let (depot, id, own_meter) = (self.depot(&image.id).await?, image.id.clone(), meter.clone());
        meter.begin("making the image fit for a pod", image.size());
        let (_scratch, layers) = blocking(move || {
            let scratch = image.library.scratch()?;
            let pack = |(number, layer): (usize, Option<&Digest>)| {
                Parcel::pack(&scratch.path.join(number.to_string()), |to| match layer {
                    Some(layer) => give_to_user(own_meter.over(File::open(image.library.layer(layer))?), to),
                    None => to.write_all(&TOP.0),
                })
            };
            let layers: io::Result<Vec<_>> =
                image.layers.iter().map(Some).chain([None]).enumerate().map(pack).collect();
            Ok((scratch, layers.map_err(|error| image.library.failed(error))?))
        })
        .await?;
        depot.push(&layers, meter).await.map(|digest| self.note(&id, &digest))
    }

    async fn depot(&self, image: &Digest) -> Result<Depot> {
        Depot::reach(&self.asker, &self.repository, format!("{:.32}-{:.16}", image.hex(), TOP.1.hex())).await
    }

    fn note(&self, image: &Digest, pushed: &Digest) {
        lock(&self.pushed).insert((self.name(), image.clone()), pushed.clone());
    }
}

/// Devices and set-id bits are left out.
fn give_to_user(layer: impl Read, to: impl Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(to);
    layer::walk(layer, |Entry { path, kind, mode, modified, size, content, .. }| {
        let header = |kind, size, mode| {
            let mut header = header(size, mode, USER);
            header.set_entry_type(kind);
            header.set_mtime(modified);
            header
        };
        let (mode, mut marker) = (mode & 0o1777, header(EntryType::Regular, 0, 0o600));
        match kind {
            Kind::Special => Ok(()),
            Kind::Folder if path.as_os_str().is_empty() => Ok(()),
            // Root could have written in any.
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
        let original = layer::forged(&[
            ("./", EntryType::Directory, ""),
            ("bin", EntryType::Directory, ""),
            ("bin/su", EntryType::Regular, "program"),
            ("bin/too", EntryType::Link, "bin/su"),
            ("sbin", EntryType::Symlink, "../bin"),
            ("bin/.wh.old", EntryType::Regular, ""),
            ("opt/.wh..wh..opq", EntryType::Regular, ""),
            ("null", EntryType::Char, ""),
        ]);
        let (mut given, mut seen) = (Vec::new(), Vec::new());
        give_to_user(&original[..], &mut given).unwrap();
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
