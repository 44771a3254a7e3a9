//! Moves images between the library and an engine.
//!
//! The engine never pulls. It is given the checked layers and one more that holds the guest, under a configuration of
//! our own, so nothing that an image asks for takes effect: no volume, no health check.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use bollard::errors::Error as ClientError;
use bollard::query_parameters::{ImportImageOptions, ListImagesOptions, RemoveImageOptions};
use futures_util::TryStreamExt;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::Engine;
use super::engine::has_status;
use crate::api::{Digest, Error, Result};
use crate::image::{ARCHITECTURE, Image, ProgressMeter};
use crate::runtime::guest_layer::{self, header};

/// No registry can have this name, so no engine will look for it in one.
const REPOSITORY: &str = "fumehood.invalid/sandbox";
const IMAGE_LABEL: &str = "fumehood.image";
const BUFFER: usize = 256 << 10;

static GUEST_LAYER: LazyLock<(Vec<u8>, Digest)> = LazyLock::new(|| guest_layer::build(0, &[]));

fn add(archive: &mut tar::Builder<impl Write>, name: &str, content: &[u8]) -> io::Result<()> {
    archive.append_data(&mut header(content.len() as u64, 0o755, 0), name, content)
}

/// Returns the engine's name for an image with this build's guest, or for the guest alone.
pub fn tag(image: Option<&Digest>) -> String {
    format!("{REPOSITORY}:{:.32}-{:.16}", image.map_or("guest", Digest::hex), GUEST_LAYER.1.hex())
}

/// Writes the archive that `docker load` reads.
fn write_archive(image: Option<&Image>, to: impl Write, meter: &ProgressMeter) -> io::Result<()> {
    let mut archive = tar::Builder::new(io::BufWriter::with_capacity(BUFFER, to));
    let mut layers = Vec::new();
    for (image, layer) in image.iter().flat_map(|image| image.layers.iter().map(move |layer| (image, layer)))
    {
        if !layers.contains(&layer) {
            let file = File::open(image.library.layer(layer))?;
            let size = file.metadata()?.len();
            archive.append_data(&mut header(size, 0o644, 0), layer.hex(), meter.reader(file).take(size))?;
        }
        layers.push(layer);
    }
    add(&mut archive, GUEST_LAYER.1.hex(), &GUEST_LAYER.0)?;
    layers.push(&GUEST_LAYER.1);

    let id = image.map(|image| &image.id);
    let configuration = json!({
        "architecture": ARCHITECTURE,
        "os": "linux",
        "created": "1970-01-01T00:00:01Z",
        "config": {"Labels": {IMAGE_LABEL: id.map_or("guest", |id| id)}},
        "rootfs": {"type": "layers", "diff_ids": layers},
    });
    let configuration = configuration.to_string();
    let name = format!("{}.json", Digest::of(configuration.as_bytes()).hex());
    add(&mut archive, &name, configuration.as_bytes())?;
    let files: Vec<_> = layers.iter().map(|layer| layer.hex()).collect();
    let manifest = json!([{"Config": name, "RepoTags": [tag(id)], "Layers": files}]);
    add(&mut archive, "manifest.json", manifest.to_string().as_bytes())?;
    archive.into_inner()?.flush()
}

impl Engine {
    pub(super) async fn has_image(&self, name: &str) -> Result<bool> {
        match self.client.inspect_image(name).await {
            Ok(_) => Ok(true),
            Err(error) if has_status(&error, 404) => Ok(false),
            Err(error) => Err(self.failed("look for an image", &error)),
        }
    }

    pub(super) async fn load(&self, image: Option<Arc<Image>>, meter: &ProgressMeter) -> Result<()> {
        meter.begin("loading the image into the engine", image.as_ref().map_or(0, |image| image.size()));
        let (near, far) = tokio::io::duplex(BUFFER);
        let near = SyncIoBridge::new(near);
        let meter = meter.clone();
        let source = image.clone();
        let writer = tokio::task::spawn_blocking(move || write_archive(source.as_deref(), near, &meter));
        let options = ImportImageOptions { quiet: true, ..ImportImageOptions::default() };
        let answers =
            self.client.import_image_stream(options, ReaderStream::with_capacity(far, BUFFER), None);
        let loaded = answers.try_for_each(async |_| Ok(())).await;
        match (writer.await.map_err(Error::internal)?, image) {
            (Err(error), Some(image)) if error.raw_os_error().is_some() => Err(image.library.failed(error)),
            _ => loaded.map_err(|error| self.failed("load the image", &error)),
        }
    }

    /// Writes the archive that `docker save` would write.
    pub async fn save(&self, name: &str, to: &Path, meter: &ProgressMeter) -> Result<()> {
        meter.begin(format!("copying {name} from the engine"), 0);
        let copy = async {
            let mut file = tokio::fs::File::create(to).await?;
            let mut chunks = std::pin::pin!(self.client.export_image(name));
            while let Some(chunk) = chunks.try_next().await? {
                file.write_all(&chunk).await?;
                meter.add(chunk.len());
            }
            Ok(file.flush().await?)
        };
        copy.await.map_err(|error: ClientError| self.failed("hand over the image", &error))
    }

    /// Removes the engine's copies of an image, whichever build's guest they hold. A copy that is in use stays.
    pub async fn remove_copies(&self, image: &Digest) {
        let filters = [("label".into(), vec![format!("{IMAGE_LABEL}={image}")])].into();
        let options = ListImagesOptions { filters: Some(filters), ..ListImagesOptions::default() };
        let copies = self.client.list_images(Some(options)).await.unwrap_or_default();
        let ours = format!("{REPOSITORY}:{:.32}-", image.hex());
        for tag in copies.iter().flat_map(|copy| &copy.repo_tags).filter(|tag| tag.starts_with(&ours)) {
            self.untag(tag).await;
        }
    }

    /// Removes a tag. The layers beneath it stay, as the cache of the next build.
    pub async fn untag(&self, tag: &str) {
        let options = RemoveImageOptions { noprune: true, ..RemoveImageOptions::default() };
        // The engine refuses to remove an image that is in use, and a tag that stays costs only space.
        let _ = self.client.remove_image(tag, Some(options), None).await;
    }
}
