//! Parses a dev container's `mounts`. A named volume becomes a volume of the project, and no mount reaches the host.

use serde_json::Value;

use crate::api::{Digest, GuestPath, Name, Volumes, WORKDIR};
use crate::formats::source_file::SourceFile;
use crate::formats::values::{is_empty, scalar_text};

const MAX_MOUNTS: usize = 64;
/// These options tune what a sandbox does not have.
const IRRELEVANT_OPTIONS: [&str; 6] =
    ["consistency", "external", "volume-label", "volume-nocopy", "tmpfs-size", "tmpfs-mode"];
/// These options can make a volume of a host's folder or device.
const DANGEROUS_OPTIONS: [&str; 2] = ["volume-driver", "volume-opt"];

#[derive(Default)]
pub struct Mounts {
    pub volumes: Volumes,
    /// The target of every mount. An anonymous volume or a tmpfs is no more than such a folder.
    pub folders: Vec<GuestPath>,
}

#[derive(Default)]
struct Mount {
    kind: Option<String>,
    source: String,
    target: String,
    other_options: Vec<String>,
}

impl Mounts {
    /// `workspace` is the path at which the file expects the project.
    pub fn read(entries: Vec<Value>, workspace: &str, file: &mut SourceFile<'_>) -> Result<Self, String> {
        if entries.len() > MAX_MOUNTS {
            return Err(format!("`mounts` may have {MAX_MOUNTS} entries"));
        }
        let mut mounts = Self::default();
        for mount in entries.into_iter().map(Mount::parse) {
            let mount = mount?;
            if mount.reaches_host() {
                file.refused.push(format!("mounts {}", mount.target));
                continue;
            }
            let target = mount.target.parse::<GuestPath>().ok().filter(|_| mount.target.starts_with('/'));
            let target = target.ok_or("each of `mounts` needs a `target` that is an absolute path")?;
            let target = target.replace_prefix(workspace.trim_end_matches('/'), WORKDIR).unwrap_or(target);
            if ["/", WORKDIR].contains(&&*target) {
                file.ignored.push(format!("mounts {target}"));
                continue;
            }
            file.ignored.extend(mount.other_options.iter().map(|option| format!("mounts {target} {option}")));
            if !mount.source.is_empty() && mount.kind.as_deref() != Some("tmpfs") {
                let first = mounts.volumes.entry(volume_name(&mount.source)?).or_insert(target.clone());
                if *first != target {
                    file.warnings.push(format!("{target} is a plain folder, since its volume is at {first}"));
                }
            }
            mounts.folders.push(target);
        }
        Ok(mounts)
    }
}

impl Mount {
    /// Parses an object, or a string as `docker run --mount` takes it.
    fn parse(entry: Value) -> Result<Self, String> {
        let options: Vec<(String, String)> = match entry {
            Value::String(text) => {
                let options = text.split(',').map(|option| option.trim().trim_matches('"'));
                let pairs = options.map(|option| option.split_once('=').unwrap_or((option, "")));
                pairs.map(|(key, value)| (key.to_ascii_lowercase(), value.into())).collect()
            }
            Value::Object(members) => {
                let given = members.into_iter().filter(|(_, value)| !is_empty(value));
                given.map(|(key, value)| (key, scalar_text(&value).unwrap_or_default())).collect()
            }
            _ => return Err("each of `mounts` is a string or an object".into()),
        };
        let mut mount = Self::default();
        for (key, value) in options {
            match key.as_str() {
                "type" => mount.kind = Some(value.to_ascii_lowercase()),
                "source" | "src" => mount.source = value,
                "target" | "destination" | "dst" => mount.target = value,
                other if other.is_empty() || IRRELEVANT_OPTIONS.contains(&other) => {}
                _ => mount.other_options.push(key),
            }
        }
        Ok(mount)
    }

    fn reaches_host(&self) -> bool {
        !matches!(self.kind.as_deref(), None | Some("volume" | "tmpfs"))
            || self.source.starts_with(['.', '~'])
            || self.source.contains(['/', '\\'])
            || self.other_options.iter().any(|option| DANGEROUS_OPTIONS.contains(&option.as_str()))
    }
}

/// A source often holds the name of the project's folder, which may be any text. Its hash then keeps it distinct.
fn volume_name(source: &str) -> Result<Name, String> {
    source.parse().or_else(|_| {
        let words = source.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let plain = String::from_iter(words.flat_map(|word| [word, "-"]));
        format!("{plain:.50}{:.12}", Digest::of(source.as_bytes()).hex()).try_into()
    })
}
