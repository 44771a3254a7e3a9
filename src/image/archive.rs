//! Imports images from tar archives: what `docker save` writes, an OCI layout, or a bare root file system.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::ingest::{ARCHITECTURE, Ingest, MAX_JSON};
use super::layer::{self, Kind, invalid_archive};
use super::registry::{Descriptor, Manifest};
use super::{Image, Library, ProgressMeter};
use crate::api::{Digest, Error, Result};

const DOCKER_INDEX: &str = "manifest.json";
const OCI_MARKER: &str = "oci-layout";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedImage {
    config: PathBuf,
    layers: Vec<PathBuf>,
}

/// Imports an archive into the library, and pins it. `origin` is what errors call the image. This call blocks.
pub fn import(
    library: &Library,
    file: &Path,
    origin: &str,
    pin: &str,
    meter: &ProgressMeter,
) -> Result<Arc<Image>> {
    let size = fs::metadata(file).ok().filter(fs::Metadata::is_file).map(|file| file.len());
    let size =
        size.ok_or_else(|| Error::not_found(format!("{} is not a file. Check its path", file.display())))?;
    let mut ingest = Ingest::new(library, origin)?;
    meter.begin(format!("reading {origin}"), size);
    let (configuration, layers) =
        open(file, &ingest.scratch.path, meter).map_err(|error| ingest.failed(error))?;
    meter.begin(
        format!("checking {origin}"),
        layers.iter().flat_map(fs::metadata).map(|file| file.len()).sum(),
    );
    let digests = layers.iter().map(|layer| ingest.check(layer, meter)).collect::<Result<Vec<_>>>()?;
    let bare =
        || serde_json::json!({"architecture": ARCHITECTURE, "os": "linux", "rootfs": {"diff_ids": digests}});
    let record = ingest.record(&configuration.unwrap_or_else(|| bare().to_string().into()))?;
    ingest.finish(&record, pin, None)
}

/// Returns the image's configuration, unless it is a bare root, and its layers as files in `scratch`.
fn open(file: &Path, scratch: &Path, meter: &ProgressMeter) -> io::Result<(Option<Vec<u8>>, Vec<PathBuf>)> {
    let mut is_image = false;
    let mut is_root = false;
    let mut count = 0;
    layer::walk(meter.reader(File::open(file)?), |entry| {
        is_image |= [DOCKER_INDEX, OCI_MARKER].iter().any(|name| entry.path == Path::new(name));
        is_root |= ["bin", "usr", "etc"].iter().any(|name| entry.path.starts_with(name));
        count += 1;
        Ok(())
    })?;
    if count == 0 {
        return Err(invalid_archive("it holds no file"));
    } else if is_root || !is_image {
        let layer = scratch.join("root");
        return fs::copy(file, &layer).map(|_| (None, vec![layer]));
    }
    let members = Members::extract(file, scratch)?;
    let SavedImage { config, layers } = if members.has(DOCKER_INDEX) {
        members.read_docker_manifest()?
    } else {
        members.read_oci_layout()?
    };
    let layers = layers.iter().map(|layer| members.file(layer).cloned()).collect::<io::Result<_>>()?;
    Ok((Some(members.bytes(&config)?), layers))
}

/// An archive's files, each kept under a number: no name from the archive reaches the disk.
struct Members(HashMap<PathBuf, PathBuf>);

impl Members {
    fn extract(archive: &Path, scratch: &Path) -> io::Result<Self> {
        let mut files = HashMap::new();
        let mut links = Vec::new();
        let mut numbers = 0u32..;
        layer::walk(File::open(archive)?, |entry| {
            match entry.kind {
                Kind::File => {
                    let file = scratch.join(numbers.next().unwrap_or_default().to_string());
                    io::copy(entry.content, &mut File::create(&file)?)?;
                    files.insert(entry.path.to_owned(), file);
                }
                // `docker save` writes a repeated layer as a link.
                Kind::Symlink(target) => {
                    links.push((entry.path.to_owned(), entry.path.with_file_name(target)))
                }
                _ => {}
            }
            Ok(())
        })?;
        for (link, target) in links {
            files.extend(files.get(&normal(&target)).cloned().map(|file| (link, file)));
        }
        Ok(Self(files))
    }

    fn has(&self, name: &str) -> bool {
        self.0.contains_key(Path::new(name))
    }

    fn file(&self, name: &Path) -> io::Result<&PathBuf> {
        self.0.get(&normal(name)).ok_or_else(|| invalid_archive(format!("it lacks {name:?}")))
    }

    fn bytes(&self, name: &Path) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        File::open(self.file(name)?)?.take(MAX_JSON).read_to_end(&mut bytes).map(|_| bytes)
    }

    fn json<T: DeserializeOwned>(&self, name: &Path) -> io::Result<T> {
        serde_json::from_slice(&self.bytes(name)?)
            .map_err(|error| invalid_archive(format!("{name:?} is malformed ({error})")))
    }

    fn read_docker_manifest(&self) -> io::Result<SavedImage> {
        let images: Vec<SavedImage> = self.json(DOCKER_INDEX.as_ref())?;
        let [only] = images.try_into().map_err(|_| invalid_archive("it must hold exactly one image"))?;
        Ok(only)
    }

    fn read_oci_layout(&self) -> io::Result<SavedImage> {
        let blob = |digest: &Digest| Path::new("blobs/sha256").join(digest.hex());
        let mut name = PathBuf::from("index.json");
        for _ in 0..Manifest::MAX_DEPTH {
            match self.json(&name)? {
                Manifest::Index { manifests } => {
                    name = blob(&Descriptor::for_this_machine(manifests)?.digest)
                }
                Manifest::Image { config, layers } => {
                    let layers = layers.iter().map(|layer| blob(&layer.digest)).collect();
                    return Ok(SavedImage { config: blob(&config.digest), layers });
                }
            }
        }
        Err(invalid_archive("its indexes lead to no image"))
    }
}

fn normal(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut normal, part| {
        match part {
            Component::Normal(name) => normal.push(name),
            Component::ParentDir => drop(normal.pop()),
            _ => {}
        }
        normal
    })
}
