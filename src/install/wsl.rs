//! Windows clients, with Fumehood in WSL2. They start it through `wsl.exe`, and name folders as Windows does.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::{Launch, Machine};

const DISTRIBUTION: &str = "WSL_DISTRO_NAME";

fn distribution() -> Option<String> {
    std::env::var(DISTRIBUTION).ok().filter(|name| !name.is_empty())
}

fn answer(command: &mut Command) -> Option<Vec<u8>> {
    let output = command.stdin(Stdio::null()).stderr(Stdio::null()).output().ok()?;
    output.status.success().then_some(output.stdout)
}

fn translated(path: &str) -> Option<PathBuf> {
    Some(
        String::from_utf8(answer(Command::new("wslpath").args(["-u", path]))?)
            .ok()?
            .trim_end_matches('\n')
            .into(),
    )
}

/// The Windows around this Linux, if there is one and it answers.
pub fn windows() -> Option<Machine> {
    let distribution = distribution()?;
    let folder = |name: &str| {
        // With /u it answers in UTF-16, and not in some code page.
        let bytes = answer(Command::new("cmd.exe").args(["/d", "/u", "/c", "echo", &format!("%{name}%")]))?;
        let units = Vec::from_iter(bytes.chunks_exact(2).map(|pair| u16::from_le_bytes([pair[0], pair[1]])));
        translated(String::from_utf16(&units).ok()?.trim())
    };
    Some(Machine { home: folder("USERPROFILE")?, applications: folder("APPDATA")?, wsl: Some(distribution) })
}

/// No variable of Windows reaches Linux, so they go on the command line.
pub fn wrap(distribution: &str, Launch { command, args, env }: Launch) -> Launch {
    let variables = env.iter().map(|(name, value)| format!("{name}={value}"));
    let start = ["--distribution", distribution, "--exec", "/usr/bin/env"].map(String::from);
    Launch {
        command: "wsl.exe".into(),
        args: start.into_iter().chain(variables).chain([command]).chain(args).collect(),
        env: Default::default(),
    }
}

/// A path of Windows as Linux has it. Any other stays as it is.
pub fn linux_path(path: &Path) -> PathBuf {
    let windows = path.to_str().filter(|_| distribution().is_some()).and_then(as_windows_path);
    windows.and_then(translated).unwrap_or_else(|| path.into())
}

/// From a URI a drive's path comes with a slash before it.
fn as_windows_path(text: &str) -> Option<&str> {
    let bare = text.strip_prefix('/').unwrap_or(text);
    match bare.as_bytes() {
        [drive, b':', b'\\' | b'/', ..] if drive.is_ascii_alphabetic() => Some(bare),
        _ => text.starts_with(r"\\").then_some(text),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_windows_paths_are_translated() {
        assert_eq!(
            [r"C:\a b", "/c:/a", r"\\wsl.localhost\D\a"].map(as_windows_path),
            [Some(r"C:\a b"), Some("c:/a"), Some(r"\\wsl.localhost\D\a")]
        );
        assert_eq!(["/home/a", "a:b", "."].map(as_windows_path), [None; 3]);
    }
}
