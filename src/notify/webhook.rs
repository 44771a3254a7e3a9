//! Posts an audit record to a webhook, signed as Standard Webhooks specifies.

use std::time::{Duration, SystemTime};

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::{Client, NoProxy, Proxy, StatusCode};

use crate::api::Digest;
use crate::egress::relay::error_chain;
use crate::egress::roots;
use crate::gate::RequestContext;
use crate::policy::Webhook;
use crate::util::text::BOM;

const POST_TIMEOUT: Duration = Duration::from_secs(10);
/// The seconds to wait before each try.
const PAUSES: [u64; 3] = [0, 1, 5];
const SHORTEST_KEY: usize = 16;

/// Posts the record, with retries. An error names neither the key nor the URL's path, which may be a secret too.
pub async fn post(context: &RequestContext, hook: &Webhook, body: &[u8]) -> Result<(), String> {
    let key = signing_key(context, hook)?;
    let client = client(context, hook)?;
    let id = format!("msg_{:.32}", Digest::of(body).hex());
    let mut failure = String::new();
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
            Err(error) => error_chain(&error.without_url()),
        };
    }
    Err(failure)
}

/// Reads the key with which a webhook's posts are signed.
pub fn signing_key(context: &RequestContext, hook: &Webhook) -> Result<hmac::Key, String> {
    let path = context.caller().expand(&hook.secret_file.0);
    let text = crate::store::read_settings(&path)
        .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    let text = String::from_utf8_lossy(&text);
    let text = text.trim_start_matches(BOM).trim();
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

fn client(
    RequestContext { policy, policy_source: patron, .. }: &RequestContext,
    hook: &Webhook,
) -> Result<Client, String> {
    let caller = patron.caller();
    let tls = roots::all(policy, caller).and_then(roots::client).map_err(|error| error.message)?;
    let mut client = Client::builder()
        .tls_backend_preconfigured(tls)
        .redirect(reqwest::redirect::Policy::none())
        .timeout(POST_TIMEOUT)
        .no_proxy();
    let proxy = policy.upstream_proxy(caller, "HTTPS_PROXY");
    if let Some(url) = proxy.filter(|_| !hook.url.at.host.is_loopback()) {
        let proxy = Proxy::https(url).map_err(|_| "the upstream proxy's URL is malformed")?;
        client =
            client.proxy(proxy.no_proxy(caller.proxy_variable("NO_PROXY").and_then(NoProxy::from_string)));
    }
    client.build().map_err(|error| error_chain(&error))
}
