//! The folders of nodes that were built alone. They lie in their target's folder, each with a
//! manifest of its own.

use mlkiln_cache::TreePath;
use mlkiln_graph::{NodeId, Visit};
use mlkiln_plan::MANIFEST;
use mlkiln_plan::manifest::Manifest;
use walkdir::WalkDir;

use super::out_folder::OutFolder;

/// The folder within a target's that holds its pieces.
pub const PIECES: &str = "pieces";

/// The folder below `out/` for the node `id`: `TARGET/pieces/PIECE/STEP`.
pub fn folder_of_piece(id: &NodeId) -> String {
    let piece = id.piece().unwrap_or(id.target());
    let parts = [id.target(), PIECES, piece].into_iter().chain(id.step());
    parts.collect::<Vec<_>>().join("/")
}

/// The folders of the pieces that have been delivered for `target`.
pub fn folders_in(out: &OutFolder, target: &str) -> Vec<String> {
    let folder = out.path.join(target);
    if !folder.join(PIECES).exists() {
        return Vec::new();
    }
    // The target's own outputs may look like a piece.
    let outputs = Manifest::in_folder(&folder).unwrap_or_default().outputs;
    let entries = WalkDir::new(folder.join(PIECES)).min_depth(2).max_depth(3).into_iter().flatten();
    entries
        .filter(|entry| entry.file_name() == MANIFEST)
        .filter_map(|entry| TreePath::below(&folder, entry.path()).ok())
        .filter(|manifest| !outputs.contains_key(manifest))
        .filter_map(|manifest| Some(format!("{target}/{}", manifest.folders().next_back()?)))
        .collect()
}

/// Whether the piece in `folder` was made by its node as that is among `visits`.
pub fn is_current(folder: &str, manifest: &Manifest, visits: &[&Visit]) -> bool {
    let mut own = visits.iter().filter(|visit| folder_of_piece(&visit.id) == folder);
    own.any(|visit| manifest.has_result_of(visit))
}
