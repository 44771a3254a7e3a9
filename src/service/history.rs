//! One sandbox's part of the audit log, for a caller that may not read the rest.

use std::collections::VecDeque;

use super::{Context, Service};
use crate::api::audit::Record;
use crate::api::{Error, Reference, Result, SandboxId};
use crate::gate::History;
use crate::util::blocking;

const LATEST: usize = 500;

impl Service {
    /// One that has ended is known only by its id.
    pub async fn history(&self, context: &Context, reference: Reference) -> Result<Vec<Record>> {
        let History(reference) = self.gate.admit(context, None, History(reference)).await?.into_inner();
        let id: SandboxId = match self.registry.find(context, &reference) {
            Ok(sandbox) => sandbox.id().clone(),
            Err(unknown) => reference.parse().map_err(|_| unknown)?,
        };
        let (log, project) = (self.gate.ledger.log(), context.confinement().map(|_| context.project_name()));
        blocking(move || {
            let is_meant = |record: &Record| {
                record.sandbox_id.as_ref() == Some(&id)
                    && project.as_ref().is_none_or(|own| *own == record.project)
            };
            let mut records = VecDeque::new();
            log.read(|line| {
                records.extend(
                    memchr::memmem::find(line.bytes, id.as_bytes())
                        .and_then(|_| line.record())
                        .filter(is_meant),
                );
                records.drain(..records.len().saturating_sub(LATEST));
                Ok::<_, Error>(())
            })?;
            match records.is_empty() {
                true => {
                    Err(Error::not_found(format!("there is no sandbox `{id}`. List the ones that exist")))
                }
                false => Ok(records.into()),
            }
        })
        .await
    }
}
