//! `mlkiln cache stats`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use anyhow::Result;
use mlkiln_cache::{CacheKey, Inventory, Size, Store, Usage, free_space};
use mlkiln_driver::budget::Budgets;
use mlkiln_graph::History;
use serde::Serialize;
use serde_json::json;

use crate::console::{self, Verbosity, answer, answer_json, count};
use crate::project::open_store;

/// How many targets of a project are shown without `-v`: the largest.
const SHOWN_TARGETS: usize = 10;

/// What one project's results take. What projects or targets share counts for each of them.
#[derive(Serialize)]
struct ProjectUsage {
    folder: String,
    /// All that its builds have used.
    #[serde(flatten)]
    usage: Usage,
    /// The part that the latest build of no target used.
    earlier_bytes: u64,
    /// What the latest build of each target used.
    targets: BTreeMap<String, Usage>,
}

pub fn run(budgets: &Budgets, json: bool) -> Result<()> {
    let budget = budgets.whole();
    let of_project = budgets.project.as_ref().map(|(_, size)| *size);
    let store = open_store()?;
    let usage = store.usage();
    let free = free_space(store.folder());
    let inventory = store.inventory();
    let measure = |project| ProjectUsage::of(&store, &inventory, project);
    let mut projects: Vec<_> = store.projects().into_iter().map(measure).collect();
    projects.retain(|project| project.usage.results > 0);
    projects.sort_by_key(|project| Reverse(project.usage.bytes));
    if json {
        let Usage { results, blobs, bytes } = usage;
        let folder = store.folder().to_string_lossy();
        return answer_json(&json!({
            "folder": folder, "results": results, "blobs": blobs, "bytes": bytes, "max_size": budget.0, "free_bytes": free,
            "project_max_size": of_project.map(|size| size.0), "projects": projects,
        }));
    }
    answer(format_args!(
        "folder  {}\nholds   {}\nbudget  {budget}",
        store.folder().display(),
        describe(usage)
    ));
    of_project
        .iter()
        .for_each(|size| answer(format_args!("        {size} for this project's own results")));
    free.iter().for_each(|&free| answer(format_args!("free    {}", Size(free))));
    projects.iter().for_each(ProjectUsage::print);
    Ok(())
}

impl ProjectUsage {
    fn of(
        store: &Store,
        inventory: &Inventory,
        (folder, mut used): (PathBuf, HashSet<CacheKey>),
    ) -> Self {
        let history = History::in_folder(&store.project_folder(&folder));
        let mut by_target = BTreeMap::<_, HashSet<_>>::new();
        for (id, past) in history.nodes() {
            by_target.entry(id.target()).or_default().insert(past.description.key());
        }
        let latest: HashSet<_> = by_target.values().flatten().copied().collect();
        used.extend(&latest);
        let usage = inventory.usage(&used);
        let targets =
            by_target.iter().map(|(name, keys)| ((*name).to_owned(), inventory.usage(keys)));
        Self {
            folder: folder.display().to_string(),
            usage,
            earlier_bytes: usage.bytes - inventory.usage(&latest).bytes,
            targets: targets.filter(|(_, usage)| usage.results > 0).collect(),
        }
    }

    fn print(&self) {
        let line =
            |bytes, what: &str| answer(format_args!("{:>10}  {what}", Size(bytes).to_string()));
        let is_gone = !std::path::Path::new(&self.folder).exists();
        answer("");
        line(self.usage.bytes, &format!("{}{}", self.folder, if is_gone { " (gone)" } else { "" }));
        let mut targets: Vec<_> = self.targets.iter().collect();
        targets.sort_by_key(|(_, usage)| Reverse(usage.bytes));
        let shown =
            if console::verbosity() == Verbosity::Verbose { usize::MAX } else { SHOWN_TARGETS };
        targets
            .iter()
            .take(shown)
            .for_each(|(name, usage)| line(usage.bytes, &format!("  {name}")));
        if targets.len() > shown {
            answer(format_args!("{:14}and {} more; -v shows all", "", targets.len() - shown));
        }
        if self.earlier_bytes > 0 {
            line(self.earlier_bytes, "  (earlier builds and indexes)");
        }
    }
}

/// A usage in words.
pub fn describe(usage: Usage) -> String {
    format!(
        "{} in {} and {}",
        Size(usage.bytes),
        count(usage.results, "result"),
        count(usage.blobs, "blob")
    )
}
