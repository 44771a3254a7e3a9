//! Keeps a sandbox's refusals until the result of its next call reports them.

use std::sync::Mutex;

use crate::api::{Blocked, Code, Error};
use crate::policy::network::Attempt;
use crate::util::lock;

/// The most refusals that one result reports.
pub const MAX_BLOCKED: usize = 12;

/// Browsers call these hosts by themselves, and work without them. A report would only hide the refusals that matter.
const BROWSERS_OWN_HOSTS: [&str; 10] = [
    "android.clients.google.com",
    "clients2.google.com",
    "connectivitycheck.gstatic.com",
    "content-autofill.googleapis.com",
    "optimizationguide-pa.googleapis.com",
    "safebrowsingohttpgateway.googleapis.com",
    "update.googleapis.com",
    "detectportal.firefox.com",
    "firefox.settings.services.mozilla.com",
    "location.services.mozilla.com",
];

#[derive(Default)]
pub struct BlockedList {
    refused: Mutex<Vec<Blocked>>,
    /// The hosts for which uv was told that its cached pages still hold.
    revalidated: Mutex<Vec<Blocked>>,
}

impl BlockedList {
    /// Adds a refusal, unless its host is a browser's own, or already fills a quarter of the list.
    pub fn add_refusal(&self, attempt: &Attempt, refusal: &Error) {
        let reason =
            if refusal.code == Code::ApprovalPending { refusal.to_string() } else { refusal.message.clone() };
        let entry = Blocked { host: attempt.host.to_string(), port: attempt.port, reason };
        if refusal.code == Code::Denied && BROWSERS_OWN_HOSTS.contains(&entry.host.as_str()) {
            return;
        }
        let mut refused = lock(&self.refused);
        if refused.iter().filter(|other| other.host == entry.host).count() < MAX_BLOCKED / 4 {
            push_if_new(&mut refused, entry);
        }
    }

    /// Adds an entry, however many its host already has.
    pub fn add(&self, entry: Blocked) {
        push_if_new(&mut lock(&self.refused), entry);
    }

    /// Adds an entry that is reported only if the command fails.
    pub fn add_revalidated(&self, entry: Blocked) {
        push_if_new(&mut lock(&self.revalidated), entry);
    }

    pub fn take(&self) -> Vec<Blocked> {
        std::mem::take(&mut *lock(&self.refused))
    }

    pub fn take_revalidated(&self) -> Vec<Blocked> {
        std::mem::take(&mut *lock(&self.revalidated))
    }
}

fn push_if_new(list: &mut Vec<Blocked>, entry: Blocked) {
    if list.len() < MAX_BLOCKED && !list.contains(&entry) {
        list.push(entry);
    }
}
