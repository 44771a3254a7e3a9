//! Reads and compares the versions of kernels, engines and other programs.

/// Returns the release of the host's kernel, as `uname -r` prints it.
#[cfg(target_os = "linux")]
pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

/// Returns whether the leading numbers of `version` come before `than`.
pub fn is_older(version: &str, than: &[u32]) -> bool {
    version.split(['.', '-', '+', '~']).map_while(|part| part.parse::<u32>().ok()).lt(than.iter().copied())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_by_number() {
        assert!(["1.1.5+ds1", "1.1.11", "1.0.0-rc93"].iter().all(|version| is_older(version, &[1, 1, 12])));
        assert!(!["1.1.12", "1.1.12-0ubuntu3", "1.2.0"].iter().any(|version| is_older(version, &[1, 1, 12])));
        assert!(is_older("1.9", &[1, 41]) && !is_older("1.41", &[1, 41]));
    }
}
