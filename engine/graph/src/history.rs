//! What a project's nodes were the last time, for explanations and estimates. No result depends
//! on it, and a build in which every node is as it was neither reads nor writes it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use mlkiln_cache::{CacheKey, Cost, Digest, Miss, Store, load_table, save_table};
use serde::{Deserialize, Serialize};

use crate::{Description, NodeId, Reason, Status, Visit};

const FORMAT: &str = "history 3";
const SUMMARY_FORMAT: &str = "history summary 1";

/// A node as the last build that reached it saw it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Past {
    /// What went into its key.
    pub description: Description,
    /// What became of it when it last ran or changed.
    pub status: Status,
    /// The number of the build in which the node last ran or changed.
    pub build: u64,
    /// Why the node last ran; or, if a cache had it, what had changed.
    pub reasons: Vec<Reason>,
    /// The nodes behind its inputs, by label.
    pub producers: Vec<(Arc<str>, NodeId)>,
    /// What its last successful run took, wherever that was.
    pub cost: Option<Cost>,
}

type Table = HashMap<NodeId, Past>;

/// The history of one project.
pub struct History {
    folder: PathBuf,
    table: OnceLock<Table>,
    by_role: OnceLock<HashMap<String, Cost>>,
}

impl History {
    /// The history kept in `folder`. It is read on first use.
    pub fn in_folder(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), table: OnceLock::new(), by_role: OnceLock::new() }
    }

    /// Every node that has been reached.
    pub fn nodes(&self) -> &HashMap<NodeId, Past> {
        self.table.get_or_init(|| self.read())
    }

    /// The file for what `id` printed in its last failed run.
    pub fn log_of(&self, id: &NodeId) -> PathBuf {
        self.folder.join("logs").join(format!("{}.log", file_name(id)))
    }

    /// What `id` took the last time; failing that, the most that any node in its role took.
    pub fn cost(&self, id: &NodeId) -> Option<Cost> {
        let own = self.nodes().get(id).and_then(|past| past.cost);
        own.or_else(|| self.by_role().get(&role(id)?).copied())
    }

    pub(crate) fn reasons(&self, id: &NodeId, now: &Description, miss: Miss) -> Vec<Reason> {
        let Some(past) = self.nodes().get(id) else { return vec![Reason::New] };
        let changes = Reason::between(&past.description, now);
        match miss {
            _ if !changes.is_empty() => changes,
            _ if !past.status.is_success() => vec![Reason::Unfinished],
            Miss::Absent => vec![Reason::Evicted],
            Miss::Damaged => vec![Reason::Damaged],
        }
    }

    /// Enters the visits of a build, for the builds after it.
    pub fn save(&self, store: &Store, visits: &[Visit]) -> Result<()> {
        let keys: Vec<_> = visits.iter().map(|visit| (&visit.id, visit.key())).collect();
        let summary = Digest::of_value("visits", &keys);
        let quiet = visits.iter().all(|visit| visit.status == Status::Cached);
        let summary_path = self.folder.join("summary");
        if quiet && load_table(&summary_path, SUMMARY_FORMAT) == Some(summary) {
            return Ok(());
        }
        let _only_writer = store.lock(CacheKey::of("history", &self.folder.to_string_lossy()))?;
        let mut table = self.read();
        let build = table.values().map(|past| past.build + 1).max().unwrap_or_default();
        for visit in visits {
            if let Some(past) = next_past(visit, table.get(&visit.id), build) {
                table.insert(visit.id.clone(), past);
            }
        }
        save_table(&self.folder.join("history"), FORMAT, &table)?;
        let complete = visits.iter().all(|visit| visit.status.is_success());
        save_table(&summary_path, SUMMARY_FORMAT, &if complete { summary } else { Digest::of("") })
    }

    fn read(&self) -> Table {
        load_table(&self.folder.join("history"), FORMAT).unwrap_or_default()
    }

    fn by_role(&self) -> &HashMap<String, Cost> {
        self.by_role.get_or_init(|| {
            let mut costs = HashMap::<_, Cost>::new();
            for (role, cost) in self.nodes().iter().filter_map(|(id, past)| role(id).zip(past.cost))
            {
                let most = costs.entry(role).or_default();
                most.seconds = most.seconds.max(cost.seconds);
                most.peak_memory = most.peak_memory.max(cost.peak_memory);
            }
            costs
        })
    }
}

/// The entry after `visit`, or `None` if the old one stands.
fn next_past(visit: &Visit, old: Option<&Past>, build: u64) -> Option<Past> {
    let (_, description) = visit.keyed.as_ref()?;
    let reasons = match (visit.status, old) {
        (Status::Ran | Status::Failed, _) => visit.reasons.clone(),
        (Status::Cached | Status::Downloaded, None) => Vec::new(),
        (Status::Cached | Status::Downloaded, Some(old)) => {
            let changes = Reason::between(&old.description, description);
            (!changes.is_empty() || !old.status.is_success()).then_some(changes)?
        }
        _ => return None,
    };
    let labelled = visit.after.iter().filter_map(|(label, id)| Some((label.clone()?, id.clone())));
    Some(Past {
        description: description.clone(),
        status: visit.status,
        build,
        reasons,
        producers: labelled.collect(),
        cost: visit.record.as_ref().map(|record| record.cost).or(old.and_then(|old| old.cost)),
    })
}

/// What like nodes share: `a.edge/block_3:bmodel` and `a/block_7:bmodel` are `a/block_:bmodel`.
fn role(id: &NodeId) -> Option<String> {
    let family = id.target().split('.').next()?;
    let piece = id.piece().unwrap_or_default().replace(|c: char| c.is_ascii_digit(), "");
    Some(format!("{family}/{piece}:{}", id.step().unwrap_or_default()))
}

/// An id as one path component.
pub(crate) fn file_name(id: &NodeId) -> String {
    id.as_str().replace(['/', ':'], "+")
}
