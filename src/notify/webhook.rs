//! Posting one record, signed as Standard Webhooks has it.

use std::time::{Duration, SystemTime};

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::{Client, NoProxy, Proxy, StatusCode};

use crate::api::Digest;
use crate::egress::relay::causes;
use crate::egress::roots;
use crate::gate::Asker;
use crate::policy::Webhook;

const TIMEOUT: Duration = Duration::from_secs(10);
/// Before each try.
const PAUSES: [u64; 3] = [0, 1, 5];
const SHORTEST_KEY: usize = 16;

/// An error names neither the key nor the URL's path, which may be a secret too.
pub async fn post(asker: &Asker, hook: &Webhook, body: &[u8]) -> Result<(), String> {
    let (key, client) = (key(asker, hook)?, client(asker, hook)?);
    let (id, mut failure) = (format!("msg_{:.32}", Digest::of(body).hex()), String::new());
    for pause in PAUSES {
        tokio::time::sleep(Duration::from_secs(pause)).await;
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let signature = hmac::sign(&key, &[format!("{id}.{time}.").as_bytes(), body].concat());
        let request = (client.post(hook.url.url.clone()).body(body.to_vec()))
            .header("content-type", "application/json")
            .header("webhook-id", &id)
            .header("webhook-timestamp", time)
            .header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signature)));
        failure = match request.send().await.map(|response| response.status()) {
            Ok(status) if status.is_success() => return Ok(()),
            Ok(status) if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                format!("it answered {status}")
            }
            Ok(status) => return Err(format!("it answered {status}")),
            Err(error) => causes(&error.without_url()),
        };
    }
    Err(failure)
}

pub fn key(asker: &Asker, hook: &Webhook) -> Result<hmac::Key, String> {
    let path = asker.caller().expand(&hook.secret_file.0);
    let text = crate::store::read_settings(&path)
        .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    let text = String::from_utf8_lossy(&text);
    let text = text.trim_start_matches('\u{feff}').trim();
    let bytes =
        text.strip_prefix("whsec_").map_or(Some(text.into()), |encoded| BASE64_STANDARD.decode(encoded).ok());
    let bytes = bytes.filter(|bytes: &Vec<u8>| bytes.len() >= SHORTEST_KEY).ok_or_else(|| {
        format!(
            "{} must hold a key of at least {SHORTEST_KEY} bytes: as it is, or as whsec_ and base64",
            path.display()
        )
    })?;
    Ok(hmac::Key::new(hmac::HMAC_SHA256, &bytes))
}

fn client(Asker { policy, patron, .. }: &Asker, hook: &Webhook) -> Result<Client, String> {
    let caller = patron.caller();
    let tls = roots::all(policy, caller).and_then(roots::client).map_err(|error| error.message)?;
    let mut client = Client::builder()
        .tls_backend_preconfigured(tls)
        .redirect(reqwest::redirect::Policy::none())
        .timeout(TIMEOUT)
        .no_proxy();
    let proxy = policy.upstream(caller, "HTTPS_PROXY");
    if let Some(url) = proxy.filter(|_| !hook.url.at.host.is_loopback()) {
        let proxy = Proxy::https(url).map_err(|_| "the upstream proxy's URL is malformed")?;
        client =
            client.proxy(proxy.no_proxy(caller.proxy_variable("NO_PROXY").and_then(NoProxy::from_string)));
    }
    client.build().map_err(|error| causes(&error))
}
