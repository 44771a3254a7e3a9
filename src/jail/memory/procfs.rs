//! Reading the files of /proc, and the figures in them.

use std::io;
use std::os::fd::AsFd;

/// Reads a file in /proc. The text is empty if the file cannot be read, as when its process has ended.
pub fn read(folder: impl AsFd, path: &str) -> String {
    let flags = rustix::fs::OFlags::RDONLY | rustix::fs::OFlags::CLOEXEC;
    let mut bytes = Vec::with_capacity(4096);
    if let Ok(file) = rustix::fs::openat(folder, path, flags, rustix::fs::Mode::empty()) {
        let _ = io::Read::read_to_end(&mut std::fs::File::from(file), &mut bytes);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Returns the number on the line that begins with `name`.
pub fn number_after(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// Sums the named figures, which are in kB, and returns bytes.
pub fn bytes(text: &str, names: &[&str]) -> u64 {
    names.iter().filter_map(|name| number_after(text, name)).sum::<u64>() << 10
}
