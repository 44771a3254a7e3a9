//! The `[[webhooks]]` section: where events are posted, and which events each webhook gets.

use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::path_values::HostFile;
use crate::api::Destination;
use crate::api::audit::Event;

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Webhook {
    /// HTTPS, or HTTP on this machine.
    pub url: Endpoint,
    /// Holds the key that signs each post.
    pub secret_file: HostFile,
    /// Default: all.
    events: Option<Vec<Topic>>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct Endpoint {
    pub url: Url,
    pub at: Destination,
}

impl TryFrom<String> for Endpoint {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parsed =
            Url::parse(&text).ok().and_then(|url| Some(Self { at: Destination::of_url(&url)?, url }));
        parsed
            .filter(|Self { url, at }| {
                url.scheme() == "https" || url.scheme() == "http" && at.host.is_loopback()
            })
            .ok_or("a webhook's `url` begins with https://, or with http:// for this machine")
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Topic {
    Started,
    Ended,
    ApprovalRequested,
    ApprovalGranted,
    ApprovalDenied,
    ApprovalExpired,
}

impl Webhook {
    /// Returns whether the webhook subscribes to this event.
    pub fn wants(&self, event: &Event) -> bool {
        let topic = match event {
            Event::Started { .. } => Topic::Started,
            Event::Ended { .. } => Topic::Ended,
            Event::ApprovalRequested { .. } => Topic::ApprovalRequested,
            Event::ApprovalGranted { .. } => Topic::ApprovalGranted,
            Event::ApprovalDenied { .. } => Topic::ApprovalDenied,
            Event::ApprovalExpired { .. } => Topic::ApprovalExpired,
            _ => return false,
        };
        self.events.as_ref().is_none_or(|topics| topics.contains(&topic))
    }
}
