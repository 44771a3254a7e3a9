//! The files that people untrack and ignore because a tool writes them, and not because they are private.

use std::path::Path;

#[rustfmt::skip]
const FOLDERS: [&str; 20] = [
    ".idea", ".vscode", ".vs", ".settings", ".fleet", ".zed", "nbproject", "xcuserdata", ".gradle", "build", "_build",
    "dist", "target", "obj", "gen", "generated", "coverage", "_site", "m4", "autom4te.cache",
];
#[rustfmt::skip]
const NAMES: [&str; 24] = [
    "Makefile", "GNUmakefile", "makefile", "Makefile.in", "configure", "config.h", "config.h.in", "config.guess",
    "config.sub", "ltmain.sh", "install-sh", "depcomp", "missing", "compile", "INSTALL", "MANIFEST", "gradlew",
    "compile_commands.json", "package-lock.json", ".project", ".classpath", ".cproject", ".DS_Store", "Thumbs.db",
];
#[rustfmt::skip]
const EXTENSIONS: [&str; 20] = [
    "iml", "ipr", "iws", "sln", "vcxproj", "vcproj", "pbxproj", "sublime-project", "ninja", "cmake", "mk", "m4", "pc",
    "lock", "o", "a", "so", "class", "pyc", "map",
];

pub fn is_generated(path: &Path) -> bool {
    let is_among = |found: Option<&std::ffi::OsStr>, names: &[&str]| {
        found.and_then(|found| found.to_str()).is_some_and(|found| names.contains(&found))
    };
    is_among(path.file_name(), &NAMES)
        || is_among(path.extension(), &EXTENSIONS)
        || path.ancestors().skip(1).any(|folder| is_among(folder.file_name(), &FOLDERS))
}
