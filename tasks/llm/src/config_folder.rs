//! The `config/` folder that the runtime needs beside a bmodel.

use std::io::Write;

use anyhow::Result;
use mlkiln_graph::{Estimate, Graph, Node, NodeRef};

use crate::checkpoint::tensor::rounded;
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
            .digest("its values", table.digest())
            .estimate(Estimate { disk: table.size(), ..Estimate::default() });
    graph.add(node, move |run| {
        let mut writer = run.store().writer()?;
        write_as(&table, half, &mut writer)?;
        run.output(EMBEDDING_FILE, writer.finish()?)
    })
}

fn write_as(table: &Tensor, half: Dtype, sink: &mut dyn Write) -> Result<()> {
    // From here on a value rounds to infinity.
    let limit = if half == Dtype::F16 { 65520.0 } else { f32::from_bits(0x7f7f_8000) };
    for band in table.floats()? {
        let band = band?;
        if let Some(value) = band.iter().find(|value| value.is_nan() || value.abs() >= limit) {
            anyhow::bail!(
                "{}: tensor {} holds {value}, which is no {half} number",
                table.file,
                table.name
            );
        }
        sink.write_all(&rounded(&band, half))?;
    }
    Ok(())
}
