//! Placeholders that let git work without the blobs that are withheld.
//!
//! Each blob gets a line of text in its place, through `refs/replace`. The repository becomes a partial clone, so that
//! git accepts their absence, and a sparse checkout, so that git never writes such a line as a file.

use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::git_folder::{add_settings, content, file};
use super::id::Id;
use super::rules::Withholding;
use crate::workspace::Tree;
use crate::workspace::scratch_repository::{Failure, Outcome, ScratchRepository};

/// The text before and after the id in a placeholder.
const LINE: (&str, &str) = ("Fumehood withholds ", " from the sandbox.");
/// Git tries each pattern on each file. With more, the checkout is not sparse.
const MAX_PATTERNS: usize = 2000;
pub const SPARSE_PATTERNS: &str = "info/sparse-checkout";

/// Before a diff, git fetches each missing blob even if that is replaced, and stops if the fetch fails.
/// So this remote's helper reports success and brings nothing.
const REMOTE: &str = r#"[remote "withheld"]
	url = withheld::
	promisor = true
	partialCloneFilter = blob:none
	skipFetchAll = true
[alias]
	remote-withheld = "!while read -r word rest; do case $word in capabilities) printf 'fetch\\noption\\n\\n';; option) echo ok;; list) echo;; fetch) asked=1;; *) test $asked || break; asked=; echo;; esac; done; :"
"#;
const SPARSE: &str = "[core]\n\tsparseCheckout = true\n\tsparseCheckoutCone = false\n[index]\n\tsparse = false\n[sparse]\n\texpectFilesOutsideOfPatterns = true\n";

pub fn is_placeholder(line: &[u8]) -> bool {
    let id = line
        .trim_ascii_end()
        .strip_prefix(LINE.0.as_bytes())
        .and_then(|rest| rest.strip_suffix(LINE.1.as_bytes()));
    id.and_then(Id::parse).is_some()
}

/// Writes the placeholders into `scratch`, and their refs and settings into `git_folder`. Returns their ids.
pub fn add(
    scratch: &ScratchRepository<'_>,
    withholding: &Withholding,
    git_folder: &mut Tree,
) -> Outcome<Vec<Id>> {
    let mut stream = String::new();
    for id in &withholding.withheld {
        // With the id in it, two versions conflict in a merge. Equal texts would be committed as the result.
        let text = format!("{}{id}{}\n", LINE.0, LINE.1);
        let _ = write!(stream, "blob\nmark :1\ndata {}\n{text}\nget-mark :1\n", text.len());
    }
    let output =
        scratch.run(&["-c", "fastimport.unpackLimit=0", "fast-import", "--quiet", "--depth=0"], stream)?;
    let placeholders = Vec::from_iter(output.split(|&byte| byte == b'\n').filter_map(Id::parse));
    if placeholders.len() != withholding.withheld.len() {
        return Err(Failure::unexpected("fast-import"));
    }
    let pairs = withholding.withheld.iter().zip(&placeholders);
    // Without the first line, which says that the refs are sorted, git sorts them itself.
    let packed = content(git_folder, "packed-refs")?;
    let lines = packed.split_inclusive(|&byte| byte == b'\n').filter(|line| !line.starts_with(b"#"));
    let mut packed = Vec::from_iter(lines.flatten().copied());
    packed.extend(
        pairs.flat_map(|(id, placeholder)| format!("{placeholder} refs/replace/{id}\n").into_bytes()),
    );
    git_folder.set_leaf("packed-refs".as_ref(), Some(file(packed)));

    if is_sparse(withholding) {
        let was_sparse =
            String::from_utf8_lossy(&content(git_folder, "config")?).contains("sparsecheckout = \"true\"");
        let mut patterns = if was_sparse { content(git_folder, SPARSE_PATTERNS)? } else { b"/*".into() };
        patterns.extend(withholding.absent.iter().flat_map(|path| exclusion(path)).chain([b'\n']));
        git_folder.set_leaf(SPARSE_PATTERNS.as_ref(), Some(file(patterns)));
    }
    add_settings(git_folder, &settings(withholding))?;
    Ok(placeholders)
}

fn is_sparse(withholding: &Withholding) -> bool {
    (1..=MAX_PATTERNS).contains(&withholding.absent.len())
}

pub fn settings(withholding: &Withholding) -> String {
    [if is_sparse(withholding) { SPARSE } else { "" }, REMOTE].concat()
}

/// Returns a new line with the pattern that leaves this path out of the checkout.
fn exclusion(path: &Path) -> Vec<u8> {
    let mut line = b"\n!/".to_vec();
    for &byte in path.as_os_str().as_bytes() {
        match byte {
            b'\n' | b'\r' => line.push(b'?'),
            b'*' | b'?' | b'[' | b'\\' | b' ' => line.extend([b'\\', byte]),
            _ => line.push(byte),
        }
    }
    line
}
