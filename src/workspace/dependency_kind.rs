//! Tells a dependency folder or a build's output from the other things that git ignores.

use std::ffi::OsStr;
use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use globset::{Glob, GlobSet};

use super::git;
use super::host_file;
use crate::util::text::BOM;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    /// Installed packages, and what says which they are. They fit any version of the project's source.
    Packages,
    /// What a build has made of the source. A build tool goes by its times to tell whether it is fresh.
    Build,
}

#[rustfmt::skip]
const PACKAGE_FOLDERS: &[&str] = &[
    "node_modules", "bower_components", "jspm_packages", ".pnpm-store", ".yarn", ".venv", "venv", "__pypackages__",
    ".tox", ".nox", ".pixi", ".eggs", "*.egg-info", "*.dist-info", "vendor", "vendor-bin", "Pods", "vcpkg_installed",
    "lua_modules", "_opam",
];
#[rustfmt::skip]
const BUILD_FOLDERS: &[&str] = &[
    "target", "__pycache__", ".gradle", ".kotlin", "_build", ".build", "dist-newstyle", ".stack-work", ".dart_tool",
    ".zig-cache", "zig-out", ".svelte-kit", ".astro", ".angular", "CMakeFiles", ".deps", ".libs", "autom4te.cache",
];
/// A folder that holds one of these names is of that kind.
#[rustfmt::skip]
const MARKERS: [(&str, Kind); 10] = [
    ("pyvenv.cfg", Kind::Packages), ("conda-meta", Kind::Packages),
    ("CACHEDIR.TAG", Kind::Build), (".rustc_info.json", Kind::Build), ("CMakeCache.txt", Kind::Build),
    ("build.ninja", Kind::Build), ("meson-info", Kind::Build), ("config.status", Kind::Build),
    ("project.assets.json", Kind::Build), ("maven-status", Kind::Build),
];
/// A folder of this name is of that kind if it lies beside one of these files.
#[rustfmt::skip]
const BESIDE: [(&str, &[&str], Kind); 3] = [
    ("build", &["build.gradle", "build.gradle.kts", "settings.gradle", "settings.gradle.kts", "binding.gyp"], Kind::Build),
    ("deps", &["mix.exs"], Kind::Packages),
    ("bin", &["obj/project.assets.json"], Kind::Build),
];
/// Libraries often have git ignore their lock file, and without it a package manager needs the network.
#[rustfmt::skip]
const PACKAGE_FILES: &[&str] = &[
    "Cargo.lock", "package-lock.json", "npm-shrinkwrap.json", "yarn.lock", "pnpm-lock.yaml", "bun.lock", "bun.lockb",
    "deno.lock", ".pnp.*", "uv.lock", "poetry.lock", "pdm.lock", "Pipfile.lock", ".pdm-python", "Gemfile.lock",
    "composer.lock", "pubspec.lock", "go.work", "go.work.sum", ".python-version", ".tool-versions", ".nvmrc",
    ".node-version", ".ruby-version", "gradle-wrapper.jar", "maven-wrapper.jar", "_version.py",
];
#[rustfmt::skip]
const BUILD_FILES: &[&str] = &[
    "*.{o,a,so,lo,la,d,gch,pch,node,wasm,class,beam,tsbuildinfo,pc}", "*.so.[0-9]*", "next-env.d.ts",
    "compile_commands.json",
];
const CONFIGURED_MARKERS: [&str; 2] = ["config.status", "CMakeCache.txt"];
/// What Autotools and CMake write among the source, beneath a folder that holds one of those markers.
#[rustfmt::skip]
const CONFIGURED_FILES: &[&str] = &[
    "{Makefile,GNUmakefile,configure,libtool,ltmain.sh,compile,depcomp,install-sh,missing,test-driver,ylwrap,ar-lib}",
    "config.{status,guess,sub,rpath}", "{build-aux,m4,stamp-h*,.dirstamp,CMakeCache.txt,build.ninja}",
    "*.{in,m4,cmake}",
];
/// A user writes such files too, and has git ignore them because they hold a secret.
const SOURCE_EXTENSIONS: [&str; 4] = ["h", "c", "inc", "mk"];
/// All that `venv`, `virtualenv`, uv and packages put at the top of a virtual environment.
#[rustfmt::skip]
const ENVIRONMENT_PARTS: &[&str] = &[
    "pyvenv.cfg", "bin", "lib", "lib64", "include", "share", "etc", "man", "pip.conf", ".gitignore", "CACHEDIR.TAG", ".lock",
];
/// How far below an ignored folder a marked one is looked for, and among how many entries at each level.
const MARKER_DEPTH: usize = 2;
const MAX_SEARCHED: usize = 32;

fn globs(patterns: &[&str]) -> GlobSet {
    let globs = patterns.iter().map(|pattern| Glob::new(pattern));
    globs.collect::<Result<Vec<_>, _>>().and_then(GlobSet::new).expect("the built-in patterns are valid")
}

fn by_name(names: &[GlobSet; 2], name: &OsStr) -> Option<Kind> {
    let mut lists = names.iter().zip([Kind::Packages, Kind::Build]);
    lists.find(|(names, _)| names.is_match(name)).map(|(_, kind)| kind)
}

fn by_marker(folder: &Path) -> Option<Kind> {
    MARKERS.iter().find(|(marker, _)| folder.join(marker).exists()).map(|(_, kind)| *kind)
}

/// Returns the kind of a host folder, by its name, its markers or the files beside it.
pub fn of_folder(folder: &Path) -> Option<Kind> {
    static NAMES: LazyLock<[GlobSet; 2]> = LazyLock::new(|| [PACKAGE_FOLDERS, BUILD_FOLDERS].map(globs));
    let (parent, name) = folder.parent().zip(folder.file_name())?;
    let by_neighbour = || {
        let (_, files, kind) = BESIDE.iter().find(|(wanted, ..)| name == *wanted)?;
        files.iter().any(|file| parent.join(file).exists()).then_some(*kind)
    };
    by_name(&NAMES, name).or_else(|| by_marker(folder)).or_else(by_neighbour)
}

fn is_environment_part(name: &OsStr) -> bool {
    ENVIRONMENT_PARTS.iter().any(|part| name == *part)
}

/// Returns whether a folder with these entries is a virtual environment and nothing else.
pub fn is_environment<'a>(mut names: impl Iterator<Item = &'a OsStr> + Clone) -> bool {
    names.clone().all(is_environment_part) && names.any(|name| name == "pyvenv.cfg")
}

fn of_file(file: &Path) -> Option<Kind> {
    static NAMES: LazyLock<[GlobSet; 2]> = LazyLock::new(|| [PACKAGE_FILES, BUILD_FILES].map(globs));
    by_name(&NAMES, file.file_name()?).or_else(|| is_program(file).then_some(Kind::Build))
}

/// Returns the dependencies at or beneath a host path that git ignores. `top` is the project's folder.
pub fn within_ignored(path: &Path, top: &Path) -> Vec<(PathBuf, Kind)> {
    let kind = if path.is_dir() { of_folder(path) } else { of_file(path) };
    let is_generated = || is_entry_point(path) || is_configured(path, top);
    let is_in_environment =
        || path.file_name().is_some_and(is_environment_part) && path.with_file_name("pyvenv.cfg").is_file();
    let kind = kind.or_else(|| is_in_environment().then_some(Kind::Packages));
    match kind.or_else(|| is_generated().then_some(Kind::Build)) {
        Some(kind) => vec![(path.into(), kind)],
        None if path.is_symlink() => Vec::new(),
        None => marked_beneath(path, MARKER_DEPTH),
    }
}

/// Finds such folders as `build/debug` and `.direnv/python-3.12`, and leaves out whatever else their parent holds.
fn marked_beneath(folder: &Path, depth: usize) -> Vec<(PathBuf, Kind)> {
    // Another checkout has dependencies of its own.
    if depth == 0 || git::has_repository(folder) {
        return Vec::new();
    }
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().take(MAX_SEARCHED);
    let inner = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let found = inner.map(|entry| entry.path()).flat_map(|inner| match by_marker(&inner) {
        Some(kind) => vec![(inner, kind)],
        None => marked_beneath(&inner, depth - 1),
    });
    found.collect()
}

/// Returns whether a file is a compiled program. A core dump has the same format, and is not executable.
fn is_program(file: &Path) -> bool {
    let mut magic = [0; 4];
    file.metadata().is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o100 != 0)
        && fs::File::open(file).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic == *b"\x7fELF"
}

fn is_configured(path: &Path, top: &Path) -> bool {
    static NAMES: LazyLock<GlobSet> = LazyLock::new(|| globs(CONFIGURED_FILES));
    let name = path.file_name().unwrap_or_default();
    let mut above = path.ancestors().skip(1).take_while(|above| above.starts_with(top));
    // Libtool wraps each program that it links in a script of the same name.
    let is_wrapper = || path.with_file_name(".libs").join(name).is_file();
    let is_source = path.extension().is_some_and(|found| SOURCE_EXTENSIONS.map(OsStr::new).contains(&found));
    let says_so = |start: Vec<u8>| {
        let heading = String::from_utf8_lossy(&start[..start.len().min(1024)]).to_lowercase();
        heading.contains("generated") || heading.contains("made by")
    };
    let is_generated =
        || path.with_added_extension("in").exists() || host_file::read_small(path).is_ok_and(says_so);
    (is_source || NAMES.is_match(name) || is_wrapper())
        && above.any(|folder| CONFIGURED_MARKERS.iter().any(|marker| folder.join(marker).exists()))
        && (!is_source || is_generated())
}

/// Returns whether the `package.json` beside a path has other packages import from there, as from `dist`.
fn is_entry_point(path: &Path) -> bool {
    fn leads_to(value: &serde_json::Value, name: &OsStr) -> bool {
        match value {
            serde_json::Value::String(target) => Path::new(target.trim_start_matches("./")).starts_with(name),
            serde_json::Value::Array(items) => items.iter().any(|item| leads_to(item, name)),
            serde_json::Value::Object(fields) => fields.values().any(|field| leads_to(field, name)),
            _ => false,
        }
    }
    let extensions = ["js", "mjs", "cjs", "ts"].map(OsStr::new);
    if !path.is_dir() && !path.extension().is_some_and(|found| extensions.contains(&found)) {
        return false;
    }
    let manifest = host_file::read_small(&path.with_file_name("package.json")).unwrap_or_default();
    let manifest = String::from_utf8_lossy(&manifest);
    let manifest: serde_json::Value = manifest.trim_start_matches(BOM).parse().unwrap_or_default();
    let name = path.file_name().unwrap_or_default();
    ["main", "module", "browser", "types", "exports", "bin"].iter().any(|key| leads_to(&manifest[key], name))
}

/// Returns whether the tools that make this file of a build put a new file in its place, and never write into the old
/// one.
pub fn is_replaced_whole(path: &Path, mode: u32, size: u64) -> bool {
    const LARGER_THAN_A_SCRIPT: u64 = 256 << 10;
    match path.extension().and_then(OsStr::to_str) {
        Some("rlib" | "rmeta" | "o" | "a" | "so" | "dwo" | "dwp") => true,
        Some("bin") => path.iter().any(|name| name == "incremental"),
        Some(_) => false,
        None => mode & 0o100 != 0 && size > LARGER_THAN_A_SCRIPT,
    }
}
