//! Picks the few modules that a machine needs out of a kernel's thousands.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::image;

/// Lists the modules that are a part of the kernel's image.
pub const BUILT_IN: &str = "modules.builtin";

const REQUIRED: [&str; 6] =
    ["virtio_mmio", "virtio_blk", "vmw_vsock_virtio_transport", "squashfs", "ext4", "overlay"];
/// The modules that are loaded if the kernel has them. Ext4 asks for its checksum by name, and nothing in a machine
/// would load that module. Without `tun`, ports are reserved.
const OPTIONAL: [&str; 3] = ["crc32c_generic", "unix", "tun"];
/// What a container engine needs for its bridges and its iptables rules, as far as the kernel has it.
const FOR_ENGINE: [&str; 16] = [
    "veth",
    "bridge",
    "br_netfilter",
    "nf_conntrack_netlink",
    "nf_tables",
    "nft_chain_nat",
    "nft_compat",
    "nft_counter",
    "xt_addrtype",
    "xt_comment",
    "xt_conntrack",
    "xt_mark",
    "xt_MASQUERADE",
    "xt_multiport",
    "xt_nat",
    "xt_tcpudp",
];

/// Copies the modules into `to`, and those that only an engine needs into `engine`. They are unpacked, under names that
/// sort in the order to load them in.
pub fn collect(folder: &Path, to: &Path, engine: &Path) -> io::Result<()> {
    let files = ignore::WalkBuilder::new(folder)
        .standard_filters(false)
        .build()
        .flatten()
        .map(|entry| entry.into_path());
    let built_in = fs::read_to_string(folder.join(BUILT_IN))?;
    let mut collector = Collector {
        files: files.filter_map(|file| Some((name_of(&file)?, file))).collect(),
        present: built_in.lines().filter_map(|line| name_of(line.as_ref())).collect(),
        count: 0,
        to,
    };
    collector.add_existing(&OPTIONAL)?;
    REQUIRED.into_iter().try_for_each(|name| collector.add(name))?;
    collector.to = engine;
    collector.add_existing(&FOR_ENGINE)
}

/// Returns the name of the module in a file, as the kernel spells it.
pub fn name_of(file: &Path) -> Option<String> {
    let (name, ending) = file.file_name()?.to_str()?.split_once(".ko")?;
    ["", ".gz", ".xz", ".zst"].contains(&ending).then(|| name.replace('-', "_"))
}

struct Collector<'a> {
    files: HashMap<String, PathBuf>,
    present: HashSet<String>,
    count: usize,
    to: &'a Path,
}

impl Collector<'_> {
    fn add_existing(&mut self, names: &[&str]) -> io::Result<()> {
        names.iter().try_for_each(|name| if self.files.contains_key(*name) { self.add(name) } else { Ok(()) })
    }

    fn add(&mut self, name: &str) -> io::Result<()> {
        if !self.present.insert(name.into()) {
            return Ok(());
        }
        let file = self
            .files
            .get(name)
            .ok_or_else(|| io::Error::other(format!("it has no `{name}`, built in or as a module")))?;
        let module = image::decompress(File::open(file)?)?;
        dependencies(&module).iter().try_for_each(|other| self.add(other))?;
        self.count += 1;
        fs::write(self.to.join(format!("{:02}-{name}.ko", self.count)), module)
    }
}

/// Returns the modules that a module needs. A package has no table of them, so they are read from the module's
/// `.modinfo`.
fn dependencies(module: &[u8]) -> Vec<String> {
    let list = module.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"depends="));
    let names = list.unwrap_or_default().split(|&byte| byte == b',').filter(|name| !name.is_empty());
    names.map(|name| String::from_utf8_lossy(name).replace('-', "_")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modules_come_after_what_they_need_and_a_missing_one_is_named() {
        let from = tempfile::tempdir().unwrap();
        let to = tempfile::tempdir().unwrap();
        let engine = tempfile::tempdir().unwrap();
        let write = |name, content: &[u8]| fs::write(from.path().join(name), content).unwrap();
        write(BUILT_IN, b"kernel/virtio_mmio.ko\nkernel/virtio_blk.ko\nfs/squashfs.ko\nfs/ext4.ko\n");
        write(
            "vmw_vsock_virtio_transport.ko.zst",
            &zstd::encode_all(&b"\0depends=v-sock,ext4\0"[..], 1).unwrap(),
        );
        write("v-sock.ko", b"\0depends=\0");
        assert!(
            collect(from.path(), to.path(), engine.path()).unwrap_err().to_string().contains("no `overlay`")
        );
        write("overlay.ko", b"");
        write("veth.ko", b"\0depends=overlay\0");
        collect(from.path(), to.path(), engine.path()).unwrap();
        assert!(engine.path().join("04-veth.ko").exists());
        let mut names = Vec::from_iter(fs::read_dir(&to).unwrap().map(|entry| entry.unwrap().file_name()));
        names.sort();
        assert_eq!(names, ["01-v_sock.ko", "02-vmw_vsock_virtio_transport.ko", "03-overlay.ko"]);
    }
}
