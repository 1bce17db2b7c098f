//! The Remote Execution API's services.

mod channel;
mod execution;

use std::io::{Read, Write};
use std::time::Duration;

use prost::Message;

use self::channel::Channel;
use crate::address::Address;
use crate::backend::Backend;
use crate::health::Fault;
use crate::proto::{self, ActionResult, Digest};

const API: &str = "build.bazel.remote.execution.v2";

/// Bytes in one message of an upload. Servers take up to 4 MiB.
const MESSAGE: u64 = 1 << 20;

/// Digests in one question, likewise.
const DIGESTS: usize = 20_000;

/// One instance on a server.
pub struct Grpc {
    channel: Channel,
    instance: String,
}

impl Grpc {
    pub fn new(address: &Address, timeout: Duration) -> Self {
        Self { channel: Channel::new(address.clone(), timeout), instance: address.path.clone() }
    }

    /// Those of `digests` that the server lacks. It is asked even about none.
    pub fn missing(&self, digests: &[Digest]) -> Result<Vec<Digest>, Fault> {
        let (method, mut missing) =
            (format!("{API}.ContentAddressableStorage/FindMissingBlobs"), Vec::new());
        for digests in digests.chunks(DIGESTS).chain(digests.is_empty().then_some(digests)) {
            let request =
                proto::FindMissing { instance: self.instance.clone(), digests: digests.to_vec() };
            missing.extend(
                decode::<proto::FindMissing>(self.channel.unary(&method, &request)?)?.digests,
            );
        }
        Ok(missing)
    }

    /// Streams a blob to `sink`, stopping early if it is too long.
    pub fn read(&self, digest: &Digest, sink: &mut dyn Write) -> Result<(), Fault> {
        if digest.size == 0 {
            return Ok(());
        }
        let mut call = self.channel.start("google.bytestream.ByteStream/Read")?;
        call.send(&proto::ReadRequest { resource: self.resource("", digest) }, true)?;
        let mut done = 0;
        while let Some(message) = call.next()? {
            let data = decode::<proto::ReadResponse>(message)?.data;
            sink.write_all(&data).map_err(local)?;
            done += data.len() as u64;
            if done > digest.size {
                break;
            }
        }
        Ok(())
    }

    /// Streams a blob from `source`.
    pub fn write(&self, digest: &Digest, source: &mut dyn Read) -> Result<(), Fault> {
        let id = format!("{:032x}", fastrand::u128(..));
        let id = format!(
            "uploads/{}-{}-4{}-a{}-{}/",
            &id[..8],
            &id[8..12],
            &id[13..16],
            &id[17..20],
            &id[20..]
        );
        let mut request =
            proto::WriteRequest { resource: self.resource(&id, digest), ..Default::default() };
        let mut call = self.channel.start("google.bytestream.ByteStream/Write")?;
        loop {
            let length = MESSAGE.min(digest.size - request.offset);
            request.data.resize(length as usize, 0);
            source.read_exact(&mut request.data).map_err(local)?;
            request.finish = request.offset + length == digest.size;
            if !call.send(&request, request.finish)? || request.finish {
                break;
            }
            request.offset += length;
        }
        let committed = decode::<proto::WriteResponse>(call.only_response()?)?.committed;
        if committed as u64 == digest.size {
            Ok(())
        } else {
            Err(Fault::broken("an upload was cut short"))
        }
    }

    fn resource(&self, upload: &str, digest: &Digest) -> String {
        let name = format!("{}/{upload}blobs/{}/{}", self.instance, digest.hash, digest.size);
        name.trim_start_matches('/').to_owned()
    }
}

impl Backend for Grpc {
    fn result(&self, action: &Digest) -> Result<Vec<u8>, Fault> {
        let (instance, action) = (self.instance.clone(), Some(action.clone()));
        let request = proto::GetActionResult { instance, action, inline_stdout: true };
        Ok(self.channel.unary(&format!("{API}.ActionCache/GetActionResult"), &request)?.into())
    }

    fn put_result(&self, action: &[Vec<u8>; 2], result: &ActionResult) -> Result<(), Fault> {
        // The API has a client upload the action and its command first.
        let digests = action.each_ref().map(|bytes| Digest::of(bytes));
        let missing = self.missing(&digests)?;
        for (digest, bytes) in
            digests.iter().zip(action).filter(|(digest, _)| missing.contains(digest))
        {
            self.put(digest, bytes)?;
        }
        let [action, _] = digests;
        let request = proto::UpdateActionResult {
            instance: self.instance.clone(),
            action: Some(action),
            result: Some(result.clone()),
        };
        self.channel.unary(&format!("{API}.ActionCache/UpdateActionResult"), &request).map(drop)
    }

    fn has(&self, digest: &Digest) -> Result<bool, Fault> {
        Ok(self.missing(std::slice::from_ref(digest))?.is_empty())
    }

    fn get(&self, digest: &Digest, buffer: &mut Vec<u8>) -> Result<(), Fault> {
        self.read(digest, buffer)
    }

    fn put(&self, digest: &Digest, mut bytes: &[u8]) -> Result<(), Fault> {
        self.write(digest, &mut bytes)
    }
}

pub fn decode<M: Message + Default>(bytes: impl bytes::Buf) -> Result<M, Fault> {
    M::decode(bytes).map_err(|_| Fault::garbled())
}

/// A failure of this machine's disk during a transfer.
pub fn local(error: impl std::fmt::Display) -> Fault {
    Fault::Permanent(format!("cannot be used ({error})"))
}
