//! Snapshots that nobody asked for outlive their sandbox, so they keep no variable's value that may be a secret.

use super::SnapshotRecord;
use crate::api::{Name, ServiceSpec};
use crate::policy::secret_text::{self, REDACTED, is_secret_value};

impl SnapshotRecord {
    /// Only the names stay of such variables, and of the services that hold such a value.
    pub fn without_secrets(&self) -> Self {
        let (mut record, is_secret) =
            (self.clone(), |(name, value): &(String, String)| is_secret_value(name, value));
        let secrets = Vec::from_iter(self.env.iter().filter(is_secret));
        record.env = self.env.filter_map(|name, value| {
            Some(if is_secret_value(name, value) { REDACTED } else { value }.into())
        });
        for spec in record.stack.services.values_mut() {
            let lines = [&spec.command, &spec.health].into_iter().flatten().map(|line| line.to_string());
            let words =
                spec.arguments.iter().flatten().cloned().chain(spec.env.iter().map(|(_, value)| value));
            let text = Vec::from_iter(lines.chain(words)).join(" ");
            if spec.env.iter().any(|variable| is_secret(&variable))
                || secrets.iter().any(|(_, value)| text.contains(value))
                || !secret_text::find(text.as_bytes()).is_empty()
            {
                *spec = ServiceSpec::default();
            }
        }
        record
    }

    /// Takes out the variables and the services of which only the names were kept, and returns those names.
    pub fn take_withheld(&mut self) -> (Vec<String>, Vec<Name>) {
        let variables =
            self.env.iter().filter(|(_, value)| value == REDACTED).map(|(name, _)| name).collect();
        self.env = self.env.filter_map(|_, value| (value != REDACTED).then(|| value.into()));
        let services = self.stack.services.extract_if(.., |_, spec| *spec == ServiceSpec::default());
        (variables, services.map(|(name, _)| name).collect())
    }
}
