//! The `config/` folder that the runtime needs beside a bmodel.

use std::io::{Read, Write};

use anyhow::Result;
use half::{bf16, f16};
use mlkiln_graph::{Estimate, Graph, Node, NodeRef};

use crate::checkpoint::{Checkpoint, Dtype, Tensor};

/// The folder's name, among a node's outputs and in `out/TARGET/`.
pub const CONFIG_FOLDER: &str = "config";
/// Where the runtime looks for an embedding that is left to the host.
pub const EMBEDDING_FILE: &str = "config/embedding.bin";

/// Adds the nodes of [`CONFIG_FOLDER`]: the model's files without its weights, and an `embedding` that
/// is left to the host, in a 16-bit type.
pub fn add_config(
    graph: &Graph,
    target: &str,
    checkpoint: &Checkpoint,
    embedding: Option<(Tensor, Dtype)>,
) -> NodeRef {
    let files = add_files(graph, target, checkpoint);
    let Some((table, half)) = embedding else { return files };
    let embedding = add_embedding(graph, target, table, half);
    graph.view(format!("{target}:config-folder"), files, [embedding], move |done| {
        let mut tree = done.record(files)?.outputs.clone();
        tree.extend(done.record(embedding)?.outputs.clone());
        Ok(tree)
    })
}

fn add_files(graph: &Graph, target: &str, checkpoint: &Checkpoint) -> NodeRef {
    let files = checkpoint.config_files.clone();
    let node = Node::new(format!("{target}:config"), "llm config", crate::logic::COMMON);
    let node = files.iter().fold(node, |node, (path, source)| node.source(path.as_str(), source));
    graph.add(node, move |run| {
        files.iter().try_for_each(|(path, source)| {
            let blob = run.store().put_source(source)?;
            run.output(&format!("{CONFIG_FOLDER}/{path}"), blob)
        })
    })
}

fn add_embedding(graph: &Graph, target: &str, table: Tensor, half: Dtype) -> NodeRef {
    let node =
        Node::new(format!("{target}/embedding:bin"), "llm embedding file", crate::logic::COMMON)
            .setting("from", table.dtype)
            .setting("to", half)
            .source(format!("tensor {}", table.name), &table.source)
            .estimate(Estimate { disk: table.source.size(), ..Estimate::default() });
    graph.add(node, move |run| {
        let mut writer = run.store().writer()?;
        write_as(&table, half, &mut writer)?;
        run.output(EMBEDDING_FILE, writer.finish()?)
    })
}

fn write_as(table: &Tensor, half: Dtype, sink: &mut dyn Write) -> Result<()> {
    let widen = |bytes: &[u8]| match (bytes, table.dtype) {
        (&[a, b, c, d], _) => f32::from_le_bytes([a, b, c, d]),
        (_, Dtype::BF16) => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
        _ => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
    };
    let (mut reader, mut chunk, mut narrow) = (table.source.reader()?, Vec::new(), Vec::new());
    while (&mut reader).take(1 << 20).read_to_end(&mut chunk)? > 0 {
        for value in chunk.chunks_exact(table.dtype.width() as usize).map(widen) {
            let (bits, finite) = match half {
                Dtype::BF16 => (bf16::from_f32(value).to_bits(), bf16::from_f32(value).is_finite()),
                _ => (f16::from_f32(value).to_bits(), f16::from_f32(value).is_finite()),
            };
            anyhow::ensure!(
                finite,
                "{}: tensor {} holds {value}, which is no {half} number",
                table.file,
                table.name
            );
            narrow.extend(bits.to_le_bytes());
        }
        sink.write_all(&narrow)?;
        chunk.clear();
        narrow.clear();
    }
    Ok(())
}
