//! The fields of the Remote Execution API's messages that mlkiln uses, with those of ByteStream and
//! of long-running operations. Decoding skips the others.

use prost::Message;

/// A SHA-256 hash in lowercase hexadecimal, and a size.
#[derive(Clone, PartialEq, Message, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Digest {
    #[prost(string, tag = "1")]
    pub hash: String,
    #[prost(uint64, tag = "2")]
    pub size: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Action {
    #[prost(message, tag = "1")]
    pub command: Option<Digest>,
    #[prost(message, tag = "2")]
    pub input_root: Option<Digest>,
    #[prost(message, tag = "6")]
    pub timeout: Option<Duration>,
    #[prost(bool, tag = "7")]
    pub do_not_cache: bool,
    #[prost(bytes, tag = "9")]
    pub salt: Vec<u8>,
    #[prost(message, tag = "10")]
    pub platform: Option<Platform>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Duration {
    #[prost(uint64, tag = "1")]
    pub seconds: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Command {
    #[prost(string, repeated, tag = "1")]
    pub arguments: Vec<String>,
    #[prost(message, tag = "5")]
    pub platform: Option<Platform>,
    #[prost(string, repeated, tag = "7")]
    pub output_paths: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Platform {
    #[prost(message, repeated, tag = "1")]
    pub properties: Vec<Property>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Property {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Directory {
    #[prost(message, repeated, tag = "1")]
    pub files: Vec<File>,
    #[prost(message, repeated, tag = "2")]
    pub directories: Vec<Subdirectory>,
    #[prost(message, repeated, tag = "3")]
    pub symlinks: Vec<Symlink>,
}

/// `FileNode` and `OutputFile`, whose `name` is a path.
#[derive(Clone, PartialEq, Message)]
pub struct File {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, tag = "2")]
    pub digest: Option<Digest>,
    #[prost(bool, tag = "4")]
    pub is_executable: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Subdirectory {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, tag = "2")]
    pub digest: Option<Digest>,
}

/// `SymlinkNode` and `OutputSymlink`.
#[derive(Clone, PartialEq, Message)]
pub struct Symlink {
    #[prost(string, tag = "1")]
    pub name: String,
}

/// The children stay encoded, since they are named by the hashes of these bytes.
#[derive(Clone, PartialEq, Message)]
pub struct Tree {
    #[prost(message, tag = "1")]
    pub root: Option<Directory>,
    #[prost(bytes, repeated, tag = "2")]
    pub children: Vec<Vec<u8>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ActionResult {
    #[prost(message, repeated, tag = "2")]
    pub files: Vec<File>,
    #[prost(message, repeated, tag = "3")]
    pub directories: Vec<OutputDirectory>,
    #[prost(int32, tag = "4")]
    pub exit_code: i32,
    #[prost(bytes, tag = "5")]
    pub stdout_raw: Vec<u8>,
    #[prost(message, tag = "6")]
    pub stdout: Option<Digest>,
    #[prost(bytes, tag = "7")]
    pub stderr_raw: Vec<u8>,
    #[prost(message, tag = "8")]
    pub stderr: Option<Digest>,
    #[prost(message, repeated, tag = "12")]
    pub symlinks: Vec<Symlink>,
}

#[derive(Clone, PartialEq, Message)]
pub struct OutputDirectory {
    #[prost(string, tag = "1")]
    pub path: String,
    #[prost(message, tag = "3")]
    pub tree: Option<Digest>,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetActionResult {
    #[prost(string, tag = "1")]
    pub instance: String,
    #[prost(message, tag = "2")]
    pub action: Option<Digest>,
    #[prost(bool, tag = "3")]
    pub inline_stdout: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct UpdateActionResult {
    #[prost(string, tag = "1")]
    pub instance: String,
    #[prost(message, tag = "2")]
    pub action: Option<Digest>,
    #[prost(message, tag = "3")]
    pub result: Option<ActionResult>,
}

/// `FindMissingBlobsRequest`, and its response.
#[derive(Clone, PartialEq, Message)]
pub struct FindMissing {
    #[prost(string, tag = "1")]
    pub instance: String,
    #[prost(message, repeated, tag = "2")]
    pub digests: Vec<Digest>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ReadRequest {
    #[prost(string, tag = "1")]
    pub resource: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct ReadResponse {
    #[prost(bytes = "bytes", tag = "10")]
    pub data: bytes::Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct WriteRequest {
    #[prost(string, tag = "1")]
    pub resource: String,
    #[prost(uint64, tag = "2")]
    pub offset: u64,
    #[prost(bool, tag = "3")]
    pub finish: bool,
    #[prost(bytes, tag = "10")]
    pub data: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
pub struct WriteResponse {
    #[prost(int64, tag = "1")]
    pub committed: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Execute {
    #[prost(string, tag = "1")]
    pub instance: String,
    #[prost(bool, tag = "3")]
    pub skip_cache_lookup: bool,
    #[prost(message, tag = "6")]
    pub action: Option<Digest>,
}

/// `WaitExecutionRequest` and `CancelOperationRequest`.
#[derive(Clone, PartialEq, Message)]
pub struct Named {
    #[prost(string, tag = "1")]
    pub name: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Operation {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, tag = "2")]
    pub metadata: Option<Any>,
    #[prost(bool, tag = "3")]
    pub done: bool,
    #[prost(message, tag = "4")]
    pub error: Option<Status>,
    #[prost(message, tag = "5")]
    pub response: Option<Any>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Any {
    #[prost(bytes, tag = "2")]
    pub value: Vec<u8>,
}

/// `ExecuteOperationMetadata`.
#[derive(Clone, PartialEq, Message)]
pub struct Progress {
    #[prost(int32, tag = "1")]
    pub stage: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct ExecuteResponse {
    #[prost(message, tag = "1")]
    pub result: Option<ActionResult>,
    #[prost(message, tag = "3")]
    pub status: Option<Status>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Status {
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(string, tag = "2")]
    pub message: String,
}
