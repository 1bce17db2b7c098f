//! The Remote Execution API's messages, and its digest in the form that mlkiln works with.

pub use bazel_remote_apis::build::bazel::remote::execution::v2 as api;
pub use bazel_remote_apis::google;

pub use self::api::ActionResult;

/// A SHA-256 hash in lowercase hexadecimal, and a size. Unlike the API's digest, it has no negative
/// size, and can be stored in a memo.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Digest {
    pub hash: String,
    pub size: u64,
}

impl Digest {
    /// The digest in a field of a server's message, unless it is absent or malformed. Its hash is
    /// safe in a path or a URL.
    pub fn from_field(field: &Option<api::Digest>) -> Option<Self> {
        let api::Digest { hash, size_bytes } = field.as_ref()?;
        let size = u64::try_from(*size_bytes).ok()?;
        let is_hex = hash.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        (hash.len() == 64 && is_hex).then(|| Self { hash: hash.clone(), size })
    }

    /// This digest as a part of a message.
    pub fn to_api(&self) -> api::Digest {
        api::Digest { hash: self.hash.clone(), size_bytes: self.size as i64 }
    }
}
