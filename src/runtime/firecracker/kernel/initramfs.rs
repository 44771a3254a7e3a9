//! Writes a machine's initramfs, which is a cpio archive of the guest, the kernel's modules and a console.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use crate::runtime::guest::guest_binary;
use crate::wire::machine::{INIT_PATH, MODULES_PATH};

const FOLDER: usize = 0o040_755;
const PROGRAM: usize = 0o100_755;
const DEVICE: usize = 0o020_600;
const CONSOLE: [usize; 2] = [5, 1];

pub fn write(module_folders: &[PathBuf], to: impl Write) -> io::Result<()> {
    let mut out = BufWriter::new(to);
    let mut add = |path: &str, mode, content: &[u8]| {
        let name = path.trim_start_matches('/');
        let [major, minor] = if mode == DEVICE { CONSOLE } else { [0, 0] };
        let fields = [0, mode, 0, 0, 1, 0, content.len(), 0, 0, major, minor, name.len() + 1, 0];
        let header = format!("070701{}{name}\0", fields.map(|field| format!("{field:08x}")).concat());
        [header.as_bytes(), content].into_iter().try_for_each(|part| {
            out.write_all(part)?;
            out.write_all(&[0; 3][..part.len().next_multiple_of(4) - part.len()])
        })
    };
    add("/dev", FOLDER, &[])?;
    add("/dev/console", DEVICE, &[])?;
    add(INIT_PATH, PROGRAM, &guest_binary())?;
    add(MODULES_PATH, FOLDER, &[])?;
    let listings = module_folders.iter().map(fs::read_dir).collect::<io::Result<Vec<_>>>()?;
    for module in listings.into_iter().flatten() {
        let module = module?;
        add(&format!("{MODULES_PATH}/{}", module.file_name().display()), PROGRAM, &fs::read(module.path())?)?;
    }
    add("TRAILER!!!", 0, &[])?;
    out.flush()
}
