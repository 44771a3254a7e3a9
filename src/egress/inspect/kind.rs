//! Classifies a request by its head. Which program sent the request never counts.

use http::header::{self, HeaderMap};

use super::packages::parameter;
use crate::policy::network::Request;

pub const PUSH_SUFFIX: &str = "/git-receive-pack";
const AUDITS: [&str; 2] = ["/-/npm/v1/security/advisories/bulk", "/-/npm/v1/security/audits/quick"];
const LFS: &str = "application/vnd.git-lfs+json";

#[derive(Debug, PartialEq)]
pub enum RequestKind {
    Push,
    Fetch,
    LfsBatch,
    /// A POST that an ordinary install or push makes, to ask about advisories or locks.
    MetadataQuery,
    Cargo,
    /// A part of an image, in the repository of this name. Its tag comes last.
    Oci {
        repository: String,
        is_tag: bool,
    },
    /// The request is an npm upload if its body says so.
    Put,
    /// The request is a PyPI upload if its body says so.
    Multipart {
        boundary: String,
    },
    Other,
}

impl RequestKind {
    pub fn of(request: &Request, headers: &HeaderMap) -> Self {
        if !request.is_write() {
            return Self::Other;
        }
        let kind = headers
            .get(header::CONTENT_TYPE)
            .map(|kind| String::from_utf8_lossy(kind.as_bytes()))
            .unwrap_or_default();
        let is_kind = |start: &str| kind.to_ascii_lowercase().starts_with(start);
        let readings = request.path_interpretations();
        let has = |method: &str| request.methods.iter().any(|own| own == method);
        let decoded =
            || percent_encoding::percent_decode_str(request.path()).decode_utf8_lossy().into_owned();
        let path = readings.as_ref().map_or_else(decoded, |[_, lenient]| lenient.clone()).to_lowercase();
        // A request that passes for a fetch needs no approval, so only the plainest form of a fetch counts.
        let is_post_to = |end: &str| {
            request.methods == ["POST"]
                && readings.is_some()
                && request.target == request.path()
                && request.target.ends_with(end)
        };
        let is_push =
            if readings.is_some() { path.ends_with(PUSH_SUFFIX) } else { path.contains(&PUSH_SUFFIX[1..]) };
        if is_push || is_kind("application/x-git-receive-pack") {
            Self::Push
        } else if is_post_to("/git-upload-pack") && is_kind("application/x-git-upload-pack-request") {
            Self::Fetch
        } else if is_post_to("/info/lfs/objects/batch") && is_kind(LFS) {
            Self::LfsBatch
        } else if AUDITS.into_iter().any(is_post_to) && is_kind("application/json")
            || is_post_to("/info/lfs/locks/verify") && is_kind(LFS)
        {
            Self::MetadataQuery
        } else if has("PUT") && path.ends_with("/api/v1/crates/new") {
            Self::Cargo
        } else if let Some(upload) = oci(&path, has("PUT")).filter(|_| !has("DELETE")) {
            upload
        } else if let Some(boundary) = parameter(&kind, "boundary").filter(|_| is_kind("multipart/")) {
            Self::Multipart { boundary }
        } else if has("PUT") {
            Self::Put
        } else {
            Self::Other
        }
    }

    pub fn may_be_query(&self) -> bool {
        matches!(self, Self::Fetch | Self::LfsBatch | Self::MetadataQuery)
    }
}

fn oci(path: &str, is_put: bool) -> Option<RequestKind> {
    let parts: Vec<_> = path.strip_prefix("/v2/")?.split('/').collect();
    let (name, is_tag) = match &parts[..] {
        [name @ .., "manifests", reference] if is_put => (name, !reference.contains(':')),
        [name @ .., "blobs", "uploads"] | [name @ .., "blobs", "uploads", _] => (name, false),
        _ => return None,
    };
    Some(RequestKind::Oci { repository: name.join("/"), is_tag })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classify(method: &str, target: &str, kind: &str) -> RequestKind {
        let request = Request {
            methods: vec![method.into()],
            target: target.into(),
            sends_data: method != "GET",
            ..Request::default()
        };
        RequestKind::of(&request, &[(header::CONTENT_TYPE, kind.parse().unwrap())].into_iter().collect())
    }

    #[test]
    fn no_spelling_hides_a_push() {
        for target in [
            "/a/git-receive-pack",
            "/a/GIT-receive-pack/",
            "/a/git%2dreceive-pack?b",
            "/a/git-receive-pack;b",
            "/a/git-receive-pack/b/..",
        ] {
            assert_eq!(classify("POST", target, "text/plain"), RequestKind::Push, "{target}");
        }
        assert_eq!(classify("POST", "/a", "application/x-git-receive-pack-request"), RequestKind::Push);
        assert_eq!(classify("GET", "/a/info/refs?service=git-receive-pack", ""), RequestKind::Other);
    }

    #[test]
    fn only_its_plainest_form_is_a_fetch() {
        let kind = "application/x-git-upload-pack-request";
        assert_eq!(classify("POST", "/a/git-upload-pack", kind), RequestKind::Fetch);
        assert_eq!(classify("POST", AUDITS[0], "application/json"), RequestKind::MetadataQuery);
        assert_eq!(classify("POST", "/a/info/lfs/locks/verify", "application/json"), RequestKind::Other);
        for (method, target) in [
            ("DELETE", "/a/git-upload-pack"),
            ("POST", "/a?/git-upload-pack"),
            ("POST", "/a/../git-upload-pack"),
        ] {
            assert_eq!(classify(method, target, kind), RequestKind::Other, "{target}");
        }
    }

    #[test]
    fn an_image_ends_with_its_tag() {
        let part = |is_tag| RequestKind::Oci { repository: "team/app".into(), is_tag };
        assert_eq!(classify("POST", "/v2/team/app/blobs/uploads/", ""), part(false));
        assert_eq!(classify("PUT", "/v2/team/app/manifests/sha256:0", ""), part(false));
        assert_eq!(classify("PUT", "/v2/team/app/manifests/1.0", ""), part(true));
    }
}
