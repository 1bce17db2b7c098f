//! What a worker says that a job wrote, as a list of paths that cannot leave the job's folder.

use std::collections::{BTreeMap, HashMap};

use mlkiln_cache::TreePath;

use super::script::{FAILED, WORK};
use crate::grpc::decode;
use crate::health::Fault;
use crate::proto::api::{self, Directory};
use crate::proto::{ActionResult, Digest};

/// The API's `Tree`, with its children left encoded. They are named by the hashes of the worker's
/// own bytes, which decoding and encoding again would lose if they hold a field that is new to us.
#[derive(prost::Message)]
struct Tree {
    #[prost(message, tag = "1")]
    root: Option<Directory>,
    #[prost(bytes, repeated, tag = "2")]
    children: Vec<Vec<u8>>,
}

/// A tree can name one folder many times, so its own size bounds nothing.
const MAX_ENTRIES: usize = 1_000_000;

/// Each file with whether it can be run, and each folder as `None`.
#[derive(Default)]
pub struct Outputs {
    pub entries: BTreeMap<TreePath, Option<(Digest, bool)>>,
    /// A link may point anywhere on the worker, so it cannot be followed from here.
    pub has_links: bool,
}

impl Outputs {
    /// Lists the outputs in `result`, which must all be `wanted`. `read` fetches a small blob.
    pub fn of(
        result: &ActionResult,
        wanted: &[&TreePath],
        read: impl Fn(&Digest) -> Result<Vec<u8>, Fault>,
    ) -> Result<Self, Fault> {
        let requested = |path: &str| {
            let path = path.strip_prefix(WORK).and_then(|path| path.strip_prefix('/'));
            wanted
                .iter()
                .find(|wanted| Some(wanted.as_str()) == path)
                .map(|&path| path.clone())
                .ok_or_else(outside)
        };
        let mut outputs = Self { has_links: !result.output_symlinks.is_empty(), ..Self::default() };
        for file in result.output_files.iter().filter(|file| file.path != FAILED) {
            outputs.add_file(requested(&file.path)?, &file.digest, file.is_executable)?;
        }
        for folder in &result.output_directories {
            let path = requested(&folder.path)?;
            let tree: Tree = decode(&read(&required(&folder.tree_digest)?)?)?;
            let children =
                tree.children.iter().map(|bytes| Ok((Digest::of(bytes), decode(bytes)?)));
            outputs.add_tree(
                path,
                &tree.root.unwrap_or_default(),
                &children.collect::<Result<_, _>>()?,
            )?;
        }
        Ok(outputs)
    }

    fn add_tree(
        &mut self,
        path: TreePath,
        root: &Directory,
        children: &HashMap<Digest, Directory>,
    ) -> Result<(), Fault> {
        let empty = Directory::default();
        let mut open = vec![(path, root)];
        while let Some((path, folder)) = open.pop() {
            self.has_links |= !folder.symlinks.is_empty();
            for file in &folder.files {
                self.add_file(child(&path, &file.name)?, &file.digest, file.is_executable)?;
            }
            for inner in &folder.directories {
                let digest = required(&inner.digest)?;
                let found = children.get(&digest).or((digest.size == 0).then_some(&empty));
                open.push((child(&path, &inner.name)?, found.ok_or_else(Fault::garbled)?));
            }
            self.add(path, None)?;
        }
        Ok(())
    }

    fn add_file(
        &mut self,
        path: TreePath,
        digest: &Option<api::Digest>,
        executable: bool,
    ) -> Result<(), Fault> {
        self.add(path, Some((required(digest)?, executable)))
    }

    fn add(&mut self, path: TreePath, entry: Option<(Digest, bool)>) -> Result<(), Fault> {
        let is_new = self.entries.insert(path, entry).is_none();
        if is_new && self.entries.len() <= MAX_ENTRIES { Ok(()) } else { Err(Fault::garbled()) }
    }
}

fn required(digest: &Option<api::Digest>) -> Result<Digest, Fault> {
    Digest::from_field(digest).ok_or_else(Fault::garbled)
}

fn child(folder: &TreePath, name: &str) -> Result<TreePath, Fault> {
    if matches!(name, "" | "." | "..") || name.contains('/') {
        return Err(outside());
    }
    TreePath::new(format!("{folder}/{name}")).map_err(|_| outside())
}

fn outside() -> Fault {
    Fault::Permanent("sent a result that names a path outside its folder".to_owned())
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::proto::api::{FileNode, OutputDirectory, OutputFile};

    /// The outputs of a result with the file `name`, and the file `inner` in the folder `d`.
    fn list(name: &str, inner: &str) -> Result<Vec<String>, Fault> {
        let digest = || Some(Digest::of(b"x").to_api());
        let inner = FileNode { name: inner.to_owned(), digest: digest(), ..Default::default() };
        let tree = api::Tree {
            root: Some(Directory { files: vec![inner], ..Directory::default() }),
            children: Vec::new(),
        };
        let folder = OutputDirectory {
            path: format!("{WORK}/d"),
            tree_digest: digest(),
            ..Default::default()
        };
        let file = OutputFile { path: name.to_owned(), digest: digest(), ..Default::default() };
        let result = ActionResult {
            output_files: vec![file],
            output_directories: vec![folder],
            ..ActionResult::default()
        };
        let wanted = ["o", "d"].map(|path| TreePath::new(path).unwrap());
        let outputs = Outputs::of(&result, &wanted.each_ref(), |_| Ok(tree.encode_to_vec()))?;
        Ok(outputs.entries.keys().map(ToString::to_string).collect())
    }

    #[test]
    fn only_paths_that_were_asked_for_are_accepted() {
        assert_eq!(list("mlkiln/work/o", "a").unwrap(), ["d", "d/a", "o"]);
        for name in ["/etc/passwd", "mlkiln/work/../o", "mlkiln/work/other", "o"] {
            assert!(list(name, "a").is_err(), "{name}");
        }
        for inner in ["..", "../o", "/a", "", "a\0"] {
            assert!(list("mlkiln/work/o", inner).is_err(), "{inner}");
        }
    }
}
