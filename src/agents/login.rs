//! The login that is kept for an agent: its tokens, which only the proxy reads, and the agent's own files, which hold placeholders.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use super::file::Login;
use super::home::Home;
use crate::api::{Error, HomeFile, Name, Result};
use crate::store::StateFolder;
use crate::util::atomic_file;

pub struct KeptLogin(PathBuf);

/// The content of each of the agent's files in base64, by its path as the agent's file gives that.
pub type LoginFiles = BTreeMap<String, String>;

impl KeptLogin {
    pub fn of(state: &StateFolder, agent: &Name) -> Self {
        Self(state.logins(agent))
    }

    pub fn access_file(&self) -> PathBuf {
        self.0.join("access-token")
    }

    pub fn refresh_file(&self) -> PathBuf {
        self.0.join("refresh-token")
    }

    fn files(&self) -> PathBuf {
        self.0.join("files.json")
    }

    pub fn exists(&self) -> bool {
        self.files().exists()
    }

    /// Completes a login for which the proxy has got a token. Without one, the files might hold a real secret.
    pub fn keep(&self, files: &LoginFiles) -> Result<()> {
        if files.is_empty() || !self.access_file().exists() {
            return Err(Error::unavailable(
                "no login to a subscription was made. Try again, or export an API key",
            ));
        }
        let json = serde_json::to_vec(files).map_err(Error::internal)?;
        atomic_file::write(&self.files(), &json).map_err(|error| self.unavailable(error))
    }

    pub fn forget(&self) -> Result<()> {
        match std::fs::remove_dir_all(&self.0) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(self.unavailable(error)),
            _ => Ok(()),
        }
    }

    pub(super) fn home_files(&self, login: &Login, home: &Home<'_>) -> Result<Vec<HomeFile>> {
        let read = std::fs::read(self.files()).and_then(|json| Ok(serde_json::from_slice(&json)?));
        let mut kept: LoginFiles = read.map_err(|error| self.unavailable(error))?;
        let files = login.files.iter().filter_map(|file| {
            let path = home.inside(file).to_string_lossy().into();
            Some(HomeFile { path, is_executable: false, base64: kept.remove(&*file.0)? })
        });
        Ok(files.collect())
    }

    fn unavailable(&self, error: io::Error) -> Error {
        Error::unavailable(format!(
            "the login in {} cannot be used: {error}. Remove that folder, and log in again",
            self.0.display()
        ))
    }
}
