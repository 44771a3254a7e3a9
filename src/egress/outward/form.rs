//! What a request may be, going by its head. Which program sent it never counts.

use http::header::{self, HeaderMap};

use super::packages::parameter;
use crate::policy::network::Request;

pub const PUSH_SUFFIX: &str = "/git-receive-pack";
const AUDITS: [&str; 2] = ["/-/npm/v1/security/advisories/bulk", "/-/npm/v1/security/audits/quick"];
const LFS: &str = "application/vnd.git-lfs+json";

#[derive(Debug, PartialEq)]
pub enum Form {
    Push,
    Fetch,
    LargeFiles,
    /// A POST that an ordinary install or push makes, to ask about advisories or locks.
    Inquiry,
    Cargo,
    /// A part of an image, in the repository of this name. Its tag comes last.
    Oci {
        repository: String,
        is_tag: bool,
    },
    /// It is an npm upload if its body says so.
    Put,
    /// It is a PyPI upload if its body says so.
    Multipart {
        boundary: String,
    },
    Other,
}

impl Form {
    pub fn of(request: &Request, headers: &HeaderMap) -> Self {
        if !request.is_write() {
            return Self::Other;
        }
        let kind = headers
            .get(header::CONTENT_TYPE)
            .map(|kind| String::from_utf8_lossy(kind.as_bytes()))
            .unwrap_or_default();
        let is_kind = |start: &str| kind.to_ascii_lowercase().starts_with(start);
        let (readings, has) =
            (request.readings(), |method: &str| request.methods.iter().any(|own| own == method));
        let decoded =
            || percent_encoding::percent_decode_str(request.path()).decode_utf8_lossy().into_owned();
        let path = readings.as_ref().map_or_else(decoded, |[_, lenient]| lenient.clone()).to_lowercase();
        // What passes for a fetch is spared a question, so only its plainest form counts.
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
            Self::LargeFiles
        } else if AUDITS.into_iter().any(is_post_to) && is_kind("application/json")
            || is_post_to("/info/lfs/locks/verify") && is_kind(LFS)
        {
            Self::Inquiry
        } else if has("PUT") && path.ends_with("/api/v1/crates/new") {
            Self::Cargo
        } else if let Some(form) = oci(&path, has("PUT")).filter(|_| !has("DELETE")) {
            form
        } else if let Some(boundary) = parameter(&kind, "boundary").filter(|_| is_kind("multipart/")) {
            Self::Multipart { boundary }
        } else if has("PUT") {
            Self::Put
        } else {
            Self::Other
        }
    }

    pub fn may_be_query(&self) -> bool {
        matches!(self, Self::Fetch | Self::LargeFiles | Self::Inquiry)
    }
}

fn oci(path: &str, is_put: bool) -> Option<Form> {
    let parts: Vec<_> = path.strip_prefix("/v2/")?.split('/').collect();
    let (name, is_tag) = match &parts[..] {
        [name @ .., "manifests", reference] if is_put => (name, !reference.contains(':')),
        [name @ .., "blobs", "uploads"] | [name @ .., "blobs", "uploads", _] => (name, false),
        _ => return None,
    };
    Some(Form::Oci { repository: name.join("/"), is_tag })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn form(method: &str, target: &str, kind: &str) -> Form {
        let request = Request {
            methods: vec![method.into()],
            target: target.into(),
            sends: method != "GET",
            is_query: false,
        };
        Form::of(&request, &[(header::CONTENT_TYPE, kind.parse().unwrap())].into_iter().collect())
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
            assert_eq!(form("POST", target, "text/plain"), Form::Push, "{target}");
        }
        assert_eq!(form("POST", "/a", "application/x-git-receive-pack-request"), Form::Push);
        assert_eq!(form("GET", "/a/info/refs?service=git-receive-pack", ""), Form::Other);
    }

    #[test]
    fn only_its_plainest_form_is_a_fetch() {
        let kind = "application/x-git-upload-pack-request";
        assert_eq!(form("POST", "/a/git-upload-pack", kind), Form::Fetch);
        assert_eq!(form("POST", AUDITS[0], "application/json"), Form::Inquiry);
        assert_eq!(form("POST", "/a/info/lfs/locks/verify", "application/json"), Form::Other);
        for (method, target) in [
            ("DELETE", "/a/git-upload-pack"),
            ("POST", "/a?/git-upload-pack"),
            ("POST", "/a/../git-upload-pack"),
        ] {
            assert_eq!(form(method, target, kind), Form::Other, "{target}");
        }
    }

    #[test]
    fn an_image_ends_with_its_tag() {
        let part = |is_tag| Form::Oci { repository: "team/app".into(), is_tag };
        assert_eq!(form("POST", "/v2/team/app/blobs/uploads/", ""), part(false));
        assert_eq!(form("PUT", "/v2/team/app/manifests/sha256:0", ""), part(false));
        assert_eq!(form("PUT", "/v2/team/app/manifests/1.0", ""), part(true));
    }
}
