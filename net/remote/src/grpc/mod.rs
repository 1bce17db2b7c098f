//! The Remote Execution API's services, behind a blocking interface.

mod connection;
mod dial;
mod execution;
mod status;
mod storage;

pub use self::execution::Ended;
pub use self::status::decode;
pub use self::storage::Grpc;
