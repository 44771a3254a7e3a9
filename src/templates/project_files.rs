//! Reads a project's own descriptions of a machine from its tree: its devcontainer and its compose file.

use std::path::{Path, PathBuf};

use crate::api::{Digest, Env, Error, Name, Result};
use crate::formats;
use crate::formats::devcontainer::{self, DevContainer, ImageSource};
use crate::image::{Catalogue, Recipe, Source};
use crate::util::blocking;
use crate::workspace::{Node, Tree};

/// A project's devcontainer, as a template.
pub struct DevContainerTemplate {
    pub recipe: Recipe,
    pub folder: PathBuf,
    pub file: DevContainer,
}

/// Returns whether a template's name stands for the project's devcontainer. A template of the user's can take that name.
pub fn is_devcontainer(catalogue: &Catalogue<'_>, name: &str) -> Result<bool> {
    Ok(name == devcontainer::NAME && catalogue.named(&name.parse().map_err(Error::internal)?)?.is_none())
}

pub async fn read_devcontainer(folder: PathBuf, tree: Tree, env: Env) -> Result<DevContainerTemplate> {
    let inner = tree
        .get(".devcontainer".as_ref())
        .and_then(Node::folder)
        .into_iter()
        .flat_map(|inner| inner.nodes.keys());
    let inner = inner.map(|name| Path::new(".devcontainer").join(name).join("devcontainer.json"));
    let found = devcontainer::DEFAULT_PATHS
        .map(PathBuf::from)
        .into_iter()
        .chain(inner)
        .find(|path| tree.leaf(path).is_some());
    let path = found.unwrap_or(devcontainer::DEFAULT_PATHS[0].into());
    let name = folder.file_name().unwrap_or_default().to_owned();
    let mut file = blocking(move || {
        devcontainer::read(&path, &|path| content_of(&tree, path), &name.to_string_lossy(), &env)
    })
    .await?;
    // A sandbox has the project at its host path too.
    file.drop_volumes(|path| folder.starts_with(&**path), "holds the project");
    let recipe = match &file.origin {
        ImageSource::Image(image) => Recipe::of_image(image.clone()),
        ImageSource::Dockerfile { file, .. } => {
            let key = Digest::of(folder.as_os_str().as_encoded_bytes());
            let name: Name =
                format!("{}-{:.12}", devcontainer::NAME, key.hex()).try_into().map_err(Error::internal)?;
            Recipe { source: Source::Own(Some(folder.join(file))), ..Recipe::own(&name) }
        }
    };
    Ok(DevContainerTemplate { recipe: Recipe { user: file.user.clone(), ..recipe }, folder, file })
}

/// Returns a small file's content, or `None` if the tree has no such file. It blocks.
pub fn content_of(tree: &Tree, path: &Path) -> Result<Option<Vec<u8>>> {
    match tree.leaf(path) {
        Some(leaf) if leaf.is_link => {
            Err(Error::invalid(format!("{} is a link. Name the file itself", path.display())))
        }
        Some(leaf) if leaf.content.size() > formats::MAX_SIZE => {
            Err(Error::limit(format!("{} is over the limit of 1 MiB. Shorten it", path.display())))
        }
        leaf => leaf
            .map(|leaf| leaf.content.chunks().collect::<Result<Vec<_>>>().map(|chunks| chunks.concat()))
            .transpose(),
    }
}
