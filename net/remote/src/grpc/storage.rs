//! A server's action cache and its content-addressed store.

use std::io::{Read, Write};
use std::time::Duration;

use prost::Message;
use tokio::sync::mpsc;
use tonic::codegen::tokio_stream::wrappers::ReceiverStream;

use super::connection::Connection;
use crate::address::Address;
use crate::backend::{Backend, MAX_RESULT};
use crate::health::Fault;
use crate::proto::api::action_cache_client::ActionCacheClient;
use crate::proto::api::content_addressable_storage_client::ContentAddressableStorageClient;
use crate::proto::google::bytestream::byte_stream_client::ByteStreamClient;
use crate::proto::google::bytestream::{ReadRequest, WriteRequest};
use crate::proto::{ActionResult, Digest, api};

/// The largest message that is read.
pub const MAX_MESSAGE: usize = MAX_RESULT as usize;

/// An upload's progress shows message by message, so even a slow line must move one within the
/// timeout.
const UPLOAD_MESSAGE_BYTES: u64 = 256 << 10;

/// This many digests stay below the 4 MiB that servers take in one message.
const DIGESTS_PER_QUESTION: usize = 20_000;

/// One instance on a server.
pub struct Grpc {
    pub(super) connection: Connection,
    pub(super) instance: String,
}

impl Grpc {
    pub fn new(address: &Address, timeout: Duration) -> Self {
        Self {
            connection: Connection::new(address.clone(), timeout),
            instance: address.path.clone(),
        }
    }

    /// Those of `digests` that the server lacks. It is asked even about none.
    pub fn missing(&self, digests: &[Digest]) -> Result<Vec<Digest>, Fault> {
        let mut missing = Vec::new();
        let questions = digests.chunks(DIGESTS_PER_QUESTION);
        for digests in questions.chain(digests.is_empty().then_some(digests)) {
            let request = api::FindMissingBlobsRequest {
                instance_name: self.instance.clone(),
                blob_digests: digests.iter().map(Digest::to_api).collect(),
                ..Default::default()
            };
            let call = self.connection.call()?;
            let mut client = ContentAddressableStorageClient::new(call.transport());
            let answer = call.wait(client.find_missing_blobs(request))?.into_inner();
            for digest in answer.missing_blob_digests {
                missing.push(Digest::from_field(&Some(digest)).ok_or_else(Fault::garbled)?);
            }
        }
        Ok(missing)
    }

    /// Streams a blob to `sink`, stopping early if it is too long.
    pub fn read(&self, digest: &Digest, sink: &mut dyn Write) -> Result<(), Fault> {
        if digest.size == 0 {
            return Ok(());
        }
        let call = self.connection.call()?;
        let mut client =
            ByteStreamClient::new(call.transport()).max_decoding_message_size(MAX_MESSAGE);
        let request =
            ReadRequest { resource_name: self.resource("", digest), ..Default::default() };
        let mut messages = call.wait(client.read(request))?.into_inner();
        let mut done = 0;
        while done <= digest.size
            && let Some(message) = call.wait(messages.message())?
        {
            sink.write_all(&message.data).map_err(Fault::local)?;
            done += message.data.len() as u64;
        }
        Ok(())
    }

    /// Streams a blob from `source`.
    pub fn write(&self, digest: &Digest, source: &mut dyn Read) -> Result<(), Fault> {
        let id = uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid();
        let resource_name = self.resource(&format!("uploads/{id}/"), digest);
        let (sender, messages) = mpsc::channel(1);
        let feed = async move {
            let mut offset = 0;
            loop {
                let mut data = vec![0; UPLOAD_MESSAGE_BYTES.min(digest.size - offset) as usize];
                source.read_exact(&mut data)?;
                let write_offset = offset as i64;
                offset += data.len() as u64;
                let finish_write = offset == digest.size;
                let resource_name = resource_name.clone();
                let message = WriteRequest { resource_name, write_offset, finish_write, data };
                if sender.send(message).await.is_err() || finish_write {
                    return std::io::Result::Ok(());
                }
            }
        };
        let call = self.connection.call()?;
        let mut client = ByteStreamClient::new(call.transport());
        let answer = call.wait(async {
            // A server that has the blob already, or refuses it, answers before it has all of it.
            tokio::select! {
                answer = client.write(ReceiverStream::new(messages)) => answer.map(Ok),
                Err(unreadable) = feed => Ok(Err(Fault::local(unreadable))),
            }
        })??;
        if answer.get_ref().committed_size as u64 == digest.size {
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
        let request = api::GetActionResultRequest {
            instance_name: self.instance.clone(),
            action_digest: Some(action.to_api()),
            inline_stdout: true,
            ..Default::default()
        };
        let call = self.connection.call()?;
        let mut client =
            ActionCacheClient::new(call.transport()).max_decoding_message_size(MAX_MESSAGE);
        Ok(call.wait(client.get_action_result(request))?.get_ref().encode_to_vec())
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
        let request = api::UpdateActionResultRequest {
            instance_name: self.instance.clone(),
            action_digest: Some(digests[0].to_api()),
            action_result: Some(result.clone()),
            ..Default::default()
        };
        let call = self.connection.call()?;
        let mut client =
            ActionCacheClient::new(call.transport()).max_decoding_message_size(MAX_MESSAGE);
        call.wait(client.update_action_result(request)).map(drop)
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
