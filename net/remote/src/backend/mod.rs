//! The kinds of server that hold a shared cache as plain objects: a folder, HTTP and S3.

mod folder;
mod http;
mod interface;
mod s3;

pub use self::folder::Folder;
pub use self::http::Http;
pub use self::interface::{Backend, MAX_RESULT};
