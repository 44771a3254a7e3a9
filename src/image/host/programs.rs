//! Shows the programs on the user's `PATH`, with what each needs of its installation and nothing else.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use regex::Regex;

use super::view::{Builder, Part, links_to};
use crate::policy::secrets::{has_secret_content, has_secret_name, script_holds_secret};
use crate::util::lock;

/// Each program that is shown alone, and each file that is hidden beside programs, is a mount.
const MAX_MOUNTS: usize = 256;
/// How long the listing of an unchanged folder is relied on. Its scripts and links may have changed meanwhile.
const LISTED_FOR: Duration = Duration::from_secs(60);
const SNIFF_BYTES: usize = 4096;

/// A folder that holds one of these is one program's installation and nothing else.
const INSTALLATION_MARKS: [&str; 7] =
    ["pyvenv.cfg", "conda-meta", "pkg/tool", "lib/modules", "lib/rustlib", "bin/m2.conf", "bin/gradle"];
/// What a program may need beside its `bin`, in any other folder.
const BESIDE_BIN: [&str; 5] = ["lib", "lib64", "libexec", "include", "share"];
/// A file in `bin` that is not executable stays in view only with one of these extensions.
const CODE_EXTENSIONS: [&str; 10] = ["sh", "bash", "py", "js", "mjs", "cjs", "pl", "rb", "jar", "so"];

/// What one folder of programs holds.
#[derive(Default)]
struct Listing {
    programs: Vec<PathBuf>,
    /// Each program that is a link or a script, with the program that it runs.
    references: Vec<(PathBuf, PathBuf)>,
    secrets: Vec<PathBuf>,
    /// Data files and folders.
    others: Vec<PathBuf>,
}

impl Listing {
    fn cached(folder: &Path, home: &Path) -> Arc<Self> {
        type Known = HashMap<PathBuf, ((u64, i64, i64), Instant, Arc<Listing>)>;
        static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);
        let Ok(found) = fs::metadata(folder) else { return Arc::default() };
        let version = (found.ino(), found.ctime(), found.ctime_nsec());
        let mut known = lock(&KNOWN);
        known.retain(|_, (_, listed_at, _)| listed_at.elapsed() < LISTED_FOR);
        if let Some((.., listing)) = known.get(folder).filter(|(listed, ..)| *listed == version) {
            return listing.clone();
        }
        let listing = Arc::new(Self::of(folder, home));
        // Within the clock's tick, the folder could change again and keep its times.
        if found.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > Duration::from_secs(2))) {
            known.insert(folder.into(), (version, Instant::now(), listing.clone()));
        }
        listing
    }

    fn of(folder: &Path, home: &Path) -> Self {
        let mut listing = Self::default();
        // Thousands of programs are there, and the distribution's scripts run nothing from elsewhere.
        let is_distributions = ["/usr/bin", "/usr/sbin"].map(Path::new).contains(&folder);
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let path = entry.path();
            if entry.file_type().is_ok_and(|kind| kind.is_symlink()) {
                let leads_out = path.canonicalize().is_ok_and(|target| {
                    target.parent() != Some(folder) && !(is_distributions && target.starts_with("/usr"))
                });
                listing.references.extend(leads_out.then(|| (path.clone(), path.clone())));
                listing.programs.push(path);
            } else if !is_distributions {
                listing.add_entry(path, home);
            }
        }
        listing
    }

    fn add_entry(&mut self, path: PathBuf, home: &Path) {
        let start = start_of(&path);
        let is_code = path.extension().is_some_and(|found| CODE_EXTENSIONS.map(OsStr::new).contains(&found));
        if is_secret(&path, &start) {
            self.secrets.push(path);
        } else if is_executable(&path) {
            let run = programs_run_by(&String::from_utf8_lossy(&start), home);
            self.references.extend(run.into_iter().map(|program| (path.clone(), program)));
            self.programs.push(path);
        } else if !is_code && !path.ends_with("__pycache__") {
            self.others.push(path);
        }
    }
}

fn start_of(file: &Path) -> Vec<u8> {
    let mut start = Vec::with_capacity(SNIFF_BYTES);
    if file.is_file() {
        // A file that cannot be read counts as empty.
        let _ = File::open(file).and_then(|file| file.take(SNIFF_BYTES as u64).read_to_end(&mut start));
    }
    start
}

fn is_secret(file: &Path, start: &[u8]) -> bool {
    let name = Path::new(file.file_name().unwrap_or_default());
    has_secret_name(file, false)
        || has_secret_content(name, start)
        || !start.contains(&0) && script_holds_secret(start)
}

fn is_executable(file: &Path) -> bool {
    file.metadata().is_ok_and(|found| found.is_file() && found.mode() & 0o111 != 0)
}

fn is_binary(file: &Path) -> bool {
    start_of(file).starts_with(b"\x7fELF")
}

/// Returns the interpreter of a script, and the programs that the script execs by their full paths.
fn programs_run_by(script: &str, home: &Path) -> Vec<PathBuf> {
    static RUN: LazyLock<Regex> = LazyLock::new(|| {
        let pattern =
            r#"(?m)^(?:#!|[ \t]*exec[ \t]|'''exec')[ \t]*["']?(/|~/|\$HOME/|\$\{HOME\}/)([^ \t\r\n"'$]+)"#;
        Regex::new(pattern).expect("the pattern is valid")
    });
    if !script.starts_with("#!") {
        return Vec::new();
    }
    let path =
        |found: regex::Captures<'_>| if &found[1] == "/" { Path::new("/") } else { home }.join(&found[2]);
    let is_elsewhere =
        |program: &PathBuf| !["/bin", "/usr/bin"].iter().any(|system| program.starts_with(system));
    RUN.captures_iter(script).map(path).filter(is_elsewhere).collect()
}

fn is_installation(folder: &Path) -> bool {
    INSTALLATION_MARKS.iter().any(|mark| folder.join(mark).exists())
}

fn is_bin(folder: &Path) -> bool {
    folder.file_name().is_some_and(|name| ["bin", "sbin", "shims"].map(OsStr::new).contains(&name))
}

impl Builder<'_> {
    /// Shows a folder of the user's `PATH`. Whatever cannot be shown is noted in `unshown`.
    pub(super) fn add_programs(&mut self, folder: &Path) {
        let Some((real, _)) = links_to(folder).filter(|(real, _)| real.is_dir()) else { return };
        // Windows programs and snaps need services of the host's, and Windows folders are slow to list.
        let is_windows = real.starts_with("/mnt") && real.iter().nth(2).is_some_and(|drive| drive.len() == 1);
        if is_windows || real.starts_with("/snap") || self.is_private(&real) {
            self.unshown.push(folder.into());
            return;
        }
        let listing = Listing::cached(&real, &self.host.caller.home);
        if !self.view.shows(&real) && !self.add_folder_of_programs(&real, &listing) {
            self.unshown.push(folder.into());
            return;
        }
        self.add_links_to(folder);
        for secret in &listing.secrets {
            self.hide(secret);
            self.unshown.extend(is_executable(secret).then(|| secret.clone()));
        }
        // A version manager's shims all run one program.
        let mut outcomes = HashMap::new();
        for (program, run) in &listing.references {
            if !*outcomes.entry(run.as_os_str()).or_insert_with(|| !run.exists() || self.add_program(run)) {
                self.unshown.push(program.clone());
            }
        }
    }

    /// Shows a folder of programs. Returns false if the folder holds too much to be shown safely.
    fn add_folder_of_programs(&mut self, folder: &Path, Listing { programs, others, .. }: &Listing) -> bool {
        match folder.parent().filter(|_| is_bin(folder)) {
            Some(prefix) if is_installation(prefix) && self.add_installation(prefix) => {}
            Some(prefix) if others.len() <= MAX_MOUNTS => {
                self.add_writable_if_at_home(folder);
                for other in others {
                    self.hide(other);
                }
                self.add_beside_bin(prefix);
            }
            // Any other folder is the user's own, and only its programs go in.
            _ if programs.len() <= MAX_MOUNTS => {
                for program in programs {
                    match fs::read_link(program) {
                        Ok(target) => self.view.add(program, Part::Link(target)),
                        Err(_) => self.show(program),
                    }
                }
            }
            _ => return false,
        }
        true
    }

    /// Shows a program wherever its links lead. Returns false if that is not safe.
    pub(super) fn add_program(&mut self, program: &Path) -> bool {
        let Some((real, links)) = links_to(program) else { return false };
        if !self.view.shows(&real) {
            let is_secret = is_secret(&real, &start_of(&real));
            if self.is_private(&real) || is_secret || !is_executable(&real) || real.starts_with("/snap") {
                return false;
            }
            self.add_surroundings(&real);
            self.show(&real);
        }
        // A virtual environment's Python is a link, and finds its packages by the folder that the link is in.
        for (link, _) in &links {
            let prefix = link.parent().filter(|folder| is_bin(folder)).and_then(Path::parent);
            if let Some(prefix) = prefix.filter(|prefix| is_installation(prefix)) {
                self.add_installation(prefix);
            }
        }
        self.add_links_to(program);
        // The interpreter of a tool's virtual environment may be installed anywhere.
        let script = String::from_utf8_lossy(&start_of(&real)).into_owned();
        let interpreters = programs_run_by(&script, &self.host.caller.home);
        interpreters.iter().filter(|program| is_binary(program)).all(|program| self.add_program(program))
    }

    /// Shows the Python of a project's virtual environment. The project may point its links anywhere.
    pub(super) fn add_python_of(&mut self, environment: &Path) -> bool {
        let python = environment.join("bin/python");
        let is_python = python.canonicalize().is_ok_and(|real| {
            real.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"py"))
                && is_binary(&real)
        });
        is_python && self.add_program(&python)
    }

    fn add_surroundings(&mut self, program: &Path) {
        let Some(folder) = program.parent() else { return };
        let packages = folder.ancestors().filter(|above| above.ends_with("node_modules")).last();
        match (packages, folder.parent().filter(|_| is_bin(folder))) {
            (Some(packages), _) => self.add_writable_if_at_home(packages),
            (_, Some(prefix)) if is_installation(prefix) && self.add_installation(prefix) => {}
            (_, Some(prefix)) => self.add_beside_bin(prefix),
            // A vendor's package, whose program is among its libraries.
            _ if folder.starts_with("/opt") && folder != Path::new("/opt") => {
                self.show(folder);
                self.hide_secrets_in(folder, 1);
            }
            _ if is_binary(program) && self.host.places.refusal_reason(folder).is_none() => {
                for name in ["lib", "_internal"] {
                    self.show(&folder.join(name));
                }
            }
            _ => {}
        }
    }

    /// Shows a folder that a variable names, if it is an installation.
    pub(super) fn add_named_installation(&mut self, folder: &Path) {
        if let Some((real, _)) = links_to(folder).filter(|(real, _)| is_installation(real))
            && self.add_installation(&real)
        {
            self.add_links_to(folder);
        }
    }

    /// Shows an installation. Returns false if the folder is more than an installation.
    fn add_installation(&mut self, prefix: &Path) -> bool {
        // `python -m venv .` puts the mark in a project.
        let is_users = prefix.join(".git").exists() || self.host.places.refusal_reason(prefix).is_some();
        if !self.view.shows(prefix) && !is_users {
            self.add_writable_if_at_home(prefix);
            self.hide_private_in_installation(prefix);
        }
        !is_users
    }

    fn add_beside_bin(&mut self, prefix: &Path) {
        let is_visible = |rest: &Path| !rest.iter().any(|name| name.as_encoded_bytes().starts_with(b"."));
        // A checkout among the user's files is a project of theirs, and its source stays out.
        if prefix.join(".git").exists() && prefix.strip_prefix(&self.host.places.home).is_ok_and(is_visible) {
            self.partly_shown.push(prefix.join("bin"));
            return;
        }
        // In a home folder, `share` has every program's data, and `lib` may be anything.
        let names = match self.host.places.refusal_reason(prefix) {
            None => &BESIDE_BIN[..],
            Some(_) => &["libexec"],
        };
        for folder in names.iter().map(|name| prefix.join(name)).filter(|folder| !folder.is_symlink()) {
            if !self.view.shows(&folder) {
                self.show(&folder);
                self.hide_secrets_in(&folder, 2);
            }
        }
    }
}
