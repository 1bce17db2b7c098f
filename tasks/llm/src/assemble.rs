//! From a model's pieces to what is delivered: a bmodel, a pipeline's tar, or MLIR.
//!
//! It does not matter which front end made the pieces. Nothing that fails the [`Contract`] is stored.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result};
use mlkiln_cache::{Content, Digest, Tree, TreePath};
use mlkiln_graph::{Finished, Graph, Input, NodeRef};
use mlkiln_tpu::{BMODEL, CombineInput, Compiler, LOWERED, Piece, Weight, combine_checked};

use crate::contract::Contract;
use crate::options::Options;

/// A piece and its place in the model.
pub struct Member {
    /// The piece. Its `io_config` is filled in from `stage_of`.
    pub piece: Piece,
    /// Whether its weights are those of another piece, so that it adds little to the bmodel.
    pub shares_weights: bool,
    /// For a decode stage: the earlier piece whose inputs and outputs it must leave where they are.
    pub stage_of: Option<String>,
    /// The weights that take the place of some of the piece's own.
    pub calibrated: Option<Calibrated>,
}

/// Weights that are known only once a node has calibrated them.
#[derive(Clone)]
pub struct Calibrated {
    pub node: NodeRef,
    /// Makes the weights from the result of `node`.
    pub weights: Arc<MakeWeights>,
}

type MakeWeights = dyn Fn(&Finished) -> Result<Vec<Weight>> + Send + Sync;

/// Adds the nodes that follow a target's MLIR.
pub struct Assembly<'a> {
    /// The graph that the nodes are added to.
    pub graph: &'a Graph,
    /// The toolchain's compiler.
    pub compiler: &'a Arc<Compiler>,
    /// The target's name.
    pub target: &'a str,
    /// The target's settings.
    pub options: &'a Options,
}

/// The name in `out/TARGET/` of a target's main output, and its path among the outputs of the node
/// that [`Assembly::add`] returns.
pub fn main_output(target: &str, options: &Options) -> (String, &'static str) {
    match (options.only_mlir, options.is_pipeline()) {
        (true, _) => (MLIR_FOLDER.to_owned(), MLIR_FOLDER),
        (_, true) => (format!("{target}_pp.tar"), PIPELINE),
        _ => (format!("{target}.bmodel"), BMODEL),
    }
}

/// The step in the id of the node that [`Assembly::add`] returns.
pub fn last_step(options: &Options) -> &'static str {
    match (options.only_mlir, options.is_pipeline()) {
        (true, _) => "modules",
        (_, true) => "tar",
        _ => "combine",
    }
}

/// The output of a `TARGET/PIECE:mlir` node.
pub const MLIR: &str = "top.mlir";
const MLIR_FOLDER: &str = "mlir";
const PIPELINE: &str = "pipeline.tar";

impl Assembly<'_> {
    /// Adds the nodes for `members`, which are in upstream's order, and returns the last.
    pub fn add(&self, members: Vec<Member>, contract: &Contract) -> Result<NodeRef> {
        if self.options.only_mlir {
            return self.mlir(members);
        }
        let mut parts = Vec::new();
        let mut nodes = HashMap::new();
        for Member { mut piece, shares_weights, stage_of, calibrated } in members {
            let first_stage =
                |name| nodes.get(&name).copied().context("a decode stage comes before its block");
            piece.io_config = stage_of.map(first_stage).transpose()?;
            let name = piece.name.clone();
            let node = match calibrated {
                Some(calibrated) => self.add_calibrated(piece, calibrated),
                None => self.compiler.add(self.graph, self.target, piece)?,
            };
            nodes.insert(name.clone(), node);
            parts.push(CombineInput { name, node, counts: !shares_weights });
        }
        self.finish(parts, contract)
    }

    /// Adds the bmodel of `piece` as soon as its `calibrated` weights are known.
    fn add_calibrated(&self, mut piece: Piece, calibrated: Calibrated) -> NodeRef {
        let Calibrated { node, weights } = calibrated;
        let id = format!("{}/{}:bmodel", self.target, piece.name);
        // The module is taken through a view that follows the calibration. So whatever reads the piece
        // follows it too, and has it run again if its codes are lost.
        if let Input::Output(mlir, _) = &mut piece.mlir {
            let (id, module) = (format!("{}/{}:calibrated", self.target, piece.name), *mlir);
            let same = move |done: &Finished| Ok(done.record(module)?.outputs.clone());
            *mlir = self.graph.view(id, module, [node], same);
        }
        let (compiler, target) = (self.compiler.clone(), self.target.to_owned());
        self.graph.then(id, [node], move |graph, done| {
            let (mut piece, calibrated) = (piece.clone(), weights(done)?);
            piece.weights.retain(|own| calibrated.iter().all(|weight| weight.name() != own.name()));
            piece.weights.extend(calibrated);
            compiler.add(graph, &target, piece)
        })
    }

    /// Adds what follows the bmodels of all pieces, and returns the last node.
    pub fn finish(&self, mut parts: Vec<CombineInput>, contract: &Contract) -> Result<NodeRef> {
        if self.options.is_pipeline() {
            return self.pipeline(parts, contract);
        }
        // Here a tied lm_head has no embedding to share with. It keeps its place, but counts.
        parts.sort_by_key(|part| !part.counts);
        if (self.options.embedding_disk || self.options.devices_per_net() > 1)
            && let Some(lm_head) = parts.iter().position(|part| part.name == "lm_head")
        {
            parts[..=lm_head].iter_mut().for_each(|part| part.counts = true);
        }
        self.combine(format!("{}:combine", self.target), parts, contract.clone())
    }

    fn combine(&self, id: String, parts: Vec<CombineInput>, contract: Contract) -> Result<NodeRef> {
        let identity = Digest::of_value("contract", &(crate::logic::COMMON, &contract));
        let check = move |nets: &[_]| contract.check(nets);
        let combined = combine_checked(self.graph, id.clone(), parts, identity, check)?;
        let Some(limit) = self.options.max_device_memory else { return Ok(combined) };
        let advice = "use a shorter `seq_length` or `max_input_length`, or fewer bits";
        limit.hold(self.graph, format!("{id}-memory"), combined, advice)
    }

    /// A bmodel per device, in a tar whose folder is named after it.
    fn pipeline(&self, parts: Vec<CombineInput>, contract: &Contract) -> Result<NodeRef> {
        let layers =
            parts.iter().filter_map(|part| layer_of(&part.name)).max().map_or(1, |last| last + 1);
        let devices = u64::from(self.options.num_device) - 2;
        let device_of = |piece: &str| match layer_of(piece) {
            Some(layer) => 1 + layer / layers.div_ceil(devices),
            None if piece.contains("embedding") || piece.contains("vit") => 0,
            None if piece.contains("add") => 1,
            None => devices + 1,
        };
        let mut groups = BTreeMap::<u64, Vec<CombineInput>>::new();
        parts
            .into_iter()
            .for_each(|part| groups.entry(device_of(&part.name)).or_default().push(part));

        let mut files = Vec::new();
        for (device, mut parts) in groups {
            let name = match device {
                0 => "embed_vit".to_owned(),
                _ if device > devices => "lmhead".to_owned(),
                _ => format!(
                    "block_{:0width$}",
                    device - 1,
                    width = (devices - 1).to_string().len().max(2)
                ),
            };
            // Upstream goes layer by layer here, and checks no size: a tied lm_head has a file of its own.
            parts.sort_by_key(|part| match layer_of(&part.name) {
                None if device == 1 => (u64::MAX, !part.counts),
                layer => (layer.unwrap_or(0), !part.counts),
            });
            parts.iter_mut().for_each(|part| part.counts = true);
            let share = contract.only(|net| device_of(net) == device);
            let node = self.combine(format!("{}:combine-{name}", self.target), parts, share)?;
            files.push((format!("{}_pp/{name}.bmodel", self.target), node));
        }
        let nodes: Vec<_> = files.iter().map(|file| file.1).collect();
        self.view("tar", nodes, move |done| {
            Ok(Tree::from([(TreePath::new(PIPELINE)?, tar(done, &files)?)]))
        })
    }

    /// The modules of the ends and of the first layer, as written and as lowered.
    fn mlir(&self, members: Vec<Member>) -> Result<NodeRef> {
        let mut files = Vec::new();
        for Member { piece, stage_of, .. } in members {
            let name = piece.name.clone();
            if stage_of.is_some() || layer_of(&name) > Some(0) {
                continue;
            }
            if let Input::Output(node, path) = &piece.mlir {
                files.push((format!("{MLIR_FOLDER}/{name}/{name}.mlir"), *node, path.to_string()));
            }
            let lowered = self.compiler.lower(self.graph, self.target, piece)?;
            files.push((
                format!("{MLIR_FOLDER}/{name}/{name}_tpu.mlir"),
                lowered,
                LOWERED.to_owned(),
            ));
        }
        self.view("modules", files.iter().map(|file| file.1).collect(), move |done| {
            files
                .iter()
                .map(|(to, node, from)| {
                    Ok((TreePath::new(to)?, done.content(*node, from)?.clone()))
                })
                .collect()
        })
    }

    fn view(
        &self,
        step: &str,
        mut nodes: Vec<NodeRef>,
        compose: impl Fn(&Finished) -> Result<Tree> + Send + Sync + 'static,
    ) -> Result<NodeRef> {
        let last = nodes.pop().context("the model has no pieces")?;
        Ok(self.graph.view(format!("{}:{step}", self.target), last, nodes, compose))
    }
}

/// The layer of `block_N`, `block_cache_N`, `block_cache_N_STAGE` or `block_kv_N`.
pub fn layer_of(piece: &str) -> Option<u64> {
    piece.strip_prefix("block_")?.split('_').find_map(|word| word.parse().ok())
}

/// A tar of bmodels. Only its headers are new bytes.
fn tar(done: &Finished, files: &[(String, NodeRef)]) -> Result<Content> {
    const BLOCK: u64 = 512;
    let mut sections = Vec::new();
    let mut padding = 0;
    for (path, node) in files {
        let bmodel = done.content(*node, BMODEL)?;
        let mut header = tar::Header::new_ustar();
        header.set_path(path).context("the target's name is too long for a tar; shorten it")?;
        header.set_size(bmodel.size());
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_cksum();
        sections.push(done.store().put(&[&vec![0; padding], &header.as_bytes()[..]].concat())?);
        sections.extend(&bmodel.sections);
        padding = (bmodel.size().next_multiple_of(BLOCK) - bmodel.size()) as usize;
    }
    sections.push(done.store().put(&vec![0; padding + 2 * BLOCK as usize])?);
    Ok(Content::new(sections))
}
