//! Snapshots that nobody asked for outlive their sandbox, so they keep no variable's value that may be a secret.

use super::SnapshotRecord;
use crate::api::{Name, ServiceSpec};
use crate::policy::secret_text::{REDACTED, is_secret_value, service_holds_secret};

impl SnapshotRecord {
    /// Only the names stay of such variables, and of the services that hold such a value.
    pub fn without_secrets(&self) -> Self {
        let mut record = self.clone();
        record.env = self.env.filter_map(|name, value| {
            Some(if is_secret_value(name, value) { REDACTED } else { value }.into())
        });
        for spec in record.stack.services.values_mut() {
            if service_holds_secret(spec, &self.env) {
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
