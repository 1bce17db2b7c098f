//! Making a target's manifest: for its delivered folder, and for the targets that read it.
//!
//! Both come from one function, so the manifest in a tarball is the one in `out/`.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use mlkiln_cache::{Digest, Store, Tree, TreePath};
use mlkiln_graph::{NodeRef, Visit};
use serde_json::{Map, Value};

use crate::manifest::{Manifest, Origin, Output, Outputs, named_node};
use crate::place::MANIFEST;
use crate::planned::PROVENANCE;
use crate::planner::Planner;
use crate::target::Target;
use crate::target_plan::TargetPlan;

/// The visits that count for each target's outputs, by the target's name.
pub type VisitsByTarget<'a> = HashMap<&'a str, Vec<&'a Visit>>;

/// Sorts a build's visits by target, without those of helpers.
pub fn by_target(visits: &[Visit]) -> VisitsByTarget<'_> {
    let mut sorted = VisitsByTarget::with_capacity(visits.len());
    for visit in visits.iter().filter(|visit| !visit.incidental) {
        sorted.entry(visit.id.target()).or_default().push(visit);
    }
    sorted
}

/// All that a manifest is made from, besides the files.
pub struct Ingredients<'a> {
    /// The target that the manifest is for.
    pub target: &'a Target,
    /// The target's plan.
    pub plan: &'a TargetPlan,
    /// The visits of the target's own nodes.
    pub visits: &'a [&'a Visit],
    planner: &'a Planner,
    all_visits: &'a VisitsByTarget<'a>,
}

impl<'a> Ingredients<'a> {
    /// The ingredients of the target with this index, if it has been planned.
    pub fn of(planner: &'a Planner, index: usize, visits: &'a VisitsByTarget<'a>) -> Option<Self> {
        let target = &planner.file().targets()[index];
        let own = visits_of(visits, target.name());
        let plan = planner.plan_of(index)?;
        Some(Self { target, plan, visits: own, planner, all_visits: visits })
    }

    /// Changes whenever the manifest would, and is much cheaper to make.
    pub fn fingerprint(&self) -> Digest {
        // A task has one key for all that it may read outside its folder, so the result counts too.
        let identity = |visit: &&Visit| (visit.key(), visit.record.as_ref().map(|it| it.digest()));
        let keys: Vec<_> = self.visits.iter().map(identity).collect();
        let upstream = self.upstream().map(|it| (it.as_planned(), Vec::from_iter(told(it.visits))));
        let version = env!("CARGO_PKG_VERSION");
        Digest::of_value("manifest", &(version, self.as_planned(), keys, Vec::from_iter(upstream)))
    }

    /// What the kind tells of the target, with what its nodes have added.
    pub fn provenance(&self) -> Map<String, Value> {
        [&self.plan.provenance].into_iter().chain(told(self.visits)).flat_map(Map::clone).collect()
    }

    /// The complete manifest of a folder with these `outputs`.
    pub fn manifest(&self, outputs: Outputs) -> Manifest {
        self.draft().complete(self.all_visits, outputs)
    }

    /// A digest of the target's name, folder and settings, and of the provenance that planning gave it.
    fn as_planned(&self) -> Digest {
        *self.plan.fingerprint.get_or_init(|| {
            let settings = &self.target.settings;
            let written = (&settings.name, settings.folder(), &settings.entries);
            Digest::of_value("target", &(written, &self.plan.provenance))
        })
    }

    /// The targets that the manifest tells of besides its own. One may come twice.
    fn upstream(&self) -> impl Iterator<Item = Ingredients<'a>> {
        let indexes = self.plan.reads.iter().chain(&self.plan.lineage);
        indexes.filter_map(|&index| Self::of(self.planner, index, self.all_visits))
    }

    fn draft(&self) -> Draft {
        let origin = |of: &Ingredients<'_>| Origin {
            kind: of.target.kind.name.to_owned(),
            settings: of.target.settings.to_json(),
            provenance: of.plan.provenance.clone(),
        };
        let upstream = self.upstream().map(|it| (it.target.name().to_owned(), origin(&it)));
        Draft {
            target: self.target.name().to_owned(),
            defined_in: self.target.settings.folder().to_owned(),
            own: origin(self),
            upstream: upstream.collect(),
        }
    }
}

/// The part of a manifest that planning knows.
#[derive(Clone)]
struct Draft {
    target: String,
    defined_in: String,
    own: Origin,
    upstream: BTreeMap<String, Origin>,
}

impl Draft {
    fn complete(self, visits: &VisitsByTarget<'_>, outputs: Outputs) -> Manifest {
        let Self { target, defined_in, mut own, mut upstream } = self;
        for (name, origin) in upstream.iter_mut().chain([(&target, &mut own)]) {
            origin.provenance.extend(told(visits_of(visits, name)).flat_map(Map::clone));
        }
        let nodes = visits_of(visits, &target).iter().filter_map(|visit| named_node(visit));
        Manifest {
            complete: true,
            mlkiln: env!("CARGO_PKG_VERSION").to_owned(),
            defined_in,
            kind: own.kind,
            settings: own.settings,
            provenance: own.provenance,
            upstream,
            nodes: nodes.collect(),
            ..Manifest::of_files(&target, outputs)
        }
    }
}

fn visits_of<'a>(all: &'a VisitsByTarget<'_>, target: &str) -> &'a [&'a Visit] {
    all.get(target).map_or(&[], Vec::as_slice)
}

/// What the nodes of `visits` add to their target's provenance.
fn told<'a>(visits: &'a [&'a Visit]) -> impl Iterator<Item = &'a Map<String, Value>> {
    let records = visits.iter().filter_map(|visit| visit.record.as_ref());
    records.filter_map(|record| record.facts[PROVENANCE].as_object())
}

impl Planner {
    /// The outputs of the planned target `producer` together with their manifest, as its delivered
    /// folder holds them. Ask for its [outputs](Self::output_of) first.
    ///
    /// A manifest tells how the outputs were made. So whatever is keyed on it runs again when that
    /// changes, even if the outputs stay the same.
    pub fn folder_of(&self, producer: usize) -> NodeRef {
        let no_visits = VisitsByTarget::new();
        let planned = Ingredients::of(self, producer, &no_visits).expect("the producer is planned");
        *planned.plan.with_manifest.get_or_init(|| {
            let root = planned.plan.root;
            let draft = planned.draft();
            let id = format!("{}:manifest", draft.target);
            let upstream = planned.upstream().map(|it| it.plan.root);
            let after = std::iter::once(root).chain(upstream).collect();
            self.graph().view_with_visits(id.into(), after, move |finished| {
                let mut tree = finished.record(root)?.outputs.clone();
                let outputs = identify(finished.store(), &tree)?;
                let manifest = draft.clone().complete(&by_target(finished.visits()), outputs);
                let blob = finished.store().hold(manifest.text()?);
                tree.insert(TreePath::new(MANIFEST)?, blob.into());
                Ok(tree)
            })
        })
    }
}

/// A manifest's list of the files in `tree`.
fn identify(store: &Store, tree: &Tree) -> Result<Outputs> {
    let mut outputs = Outputs::new();
    for (path, content) in tree {
        let output = Output { size: content.size(), blake3: store.digest_of_bytes(content)? };
        outputs.insert(path.clone(), Some(output));
    }
    Ok(outputs)
}
