//! What the user has been asked, and which projects' files they trust. Each write is synced.

use std::collections::HashMap;

use super::database::{Database, Error, parsed};
use crate::api::{ApprovalId, Digest};

pub struct ApprovalStore(pub Database);

impl ApprovalStore {
    /// Returns each request as JSON, oldest first.
    pub fn approvals(&self) -> Result<Vec<String>, Error> {
        let connection = self.0.connection();
        let mut query = connection.prepare("SELECT request FROM approvals ORDER BY number")?;
        Ok(query.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    pub fn keep_approval(&self, id: &ApprovalId, request: &str) -> Result<(), Error> {
        let statement =
            "INSERT INTO approvals (id, request) VALUES (?1, ?2) ON CONFLICT (id) DO UPDATE SET request = ?2";
        Ok(self.0.connection().execute(statement, [id, request]).map(drop)?)
    }

    pub fn forget_approval(&self, id: &ApprovalId) -> Result<(), Error> {
        Ok(self.0.connection().execute("DELETE FROM approvals WHERE id = ?", [&**id]).map(drop)?)
    }
}

pub struct TrustStore(pub Database);

impl TrustStore {
    /// Returns the digest of the trusted file of each project.
    pub fn trusted(&self) -> Result<HashMap<String, Digest>, Error> {
        let connection = self.0.connection();
        let mut query = connection.prepare("SELECT project, digest FROM trusted")?;
        Ok(query.query_map([], |row| Ok((row.get(0)?, parsed(row, 1)?)))?.collect::<Result<_, _>>()?)
    }

    /// Trusts a project's file with this content. Without a digest, the trust ends.
    pub fn trust(&self, project: &str, digest: Option<&Digest>) -> Result<(), Error> {
        match digest {
            Some(digest) => {
                self.0.connection().execute("INSERT OR REPLACE INTO trusted VALUES (?, ?)", [project, digest])
            }
            None => self.0.connection().execute("DELETE FROM trusted WHERE project = ?", [project]),
        }?;
        Ok(())
    }
}
