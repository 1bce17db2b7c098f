//! A target whose pieces are known only after one of its nodes has run.

#![allow(clippy::unwrap_used)]

use std::path::Path;

use anyhow::{Result, ensure};
use mlkiln_cache::Store;
use mlkiln_driver::build::{Built, build};
use mlkiln_driver::execution::Execution;
use mlkiln_driver::project::Project;
use mlkiln_driver::survey::survey;
use mlkiln_graph::{History, Node, Status, Visit};
use mlkiln_plan::commands::Commands;
use mlkiln_plan::{BuildFile, Grammar, Kind, Lock, LockMode, Planned, Planner, Settings};
use mlkiln_remote::{Choices, Remotes};

const GRAMMAR: Grammar = Grammar {
    kinds: &[Kind { name: "late", about: "", keys: &[], plan, commands: Commands::NONE }],
    sections: &[mlkiln_driver::budget::SECTION, mlkiln_remote::SECTION],
};

/// `TARGET:survey`, which fails in the target `bad`, and after it `TARGET/piece:txt`.
fn plan(planner: &Planner, settings: &Settings) -> Result<Planned> {
    let target = settings.name().to_owned();
    let is_good = target != "bad";
    let survey = Node::without_logic(format!("{target}:survey"), "survey").setting("good", is_good);
    let survey = planner.graph().add(survey, move |_| {
        ensure!(is_good, "the survey failed");
        Ok(())
    });
    let piece = std::sync::OnceLock::new();
    let id = format!("{target}:pieces");
    let add_piece = move |graph: &mlkiln_graph::Graph| {
        let node = Node::without_logic(format!("{target}/piece:txt"), "piece");
        *piece.get_or_init(|| graph.add(node, |run| run.output_bytes("made.txt", "text")))
    };
    let add_piece = std::sync::Arc::new(add_piece);
    let add_again = add_piece.clone();
    let pieces = planner.graph().then(id, [survey], move |graph, _| {
        add_piece(graph);
        Ok(survey)
    });
    let last = format!("{}:all", settings.name());
    let all = planner.graph().then(last, [pieces], move |graph, _| Ok(add_again(graph)));
    Ok(Planned::new().add_all(all, None).pieces_after(pieces))
}

fn open(root: &Path) -> Project {
    let file = BuildFile::from_text(root, "Build.toml", "[late.m]\n[late.bad]", GRAMMAR).unwrap();
    let store = Store::open(&root.join("cache")).unwrap();
    let state = store.project_folder(root);
    Project {
        history: History::in_folder(&state),
        remotes: Remotes::connect(&file, &Choices::default(), &store).unwrap(),
        planner: Planner::new(file, store, Lock::load(root, LockMode::InMemory).unwrap()),
        state,
    }
}

fn built(root: &Path, words: &[&str]) -> Built {
    let mut project = open(root);
    project.plan_all(&[0, 1]).unwrap();
    let execution = Execution {
        observer: &(),
        jobs: 1,
        memory: u64::MAX,
        keep_going: true,
        timeout: None,
        sandbox: false,
        keep_failed: false,
    };
    let words: Vec<_> = words.iter().map(ToString::to_string).collect();
    let mut built = Built::default();
    build(&project, &execution, &words, &mut built).unwrap();
    built
}

fn statuses(visits: &[Visit]) -> Vec<(&str, Status)> {
    visits.iter().map(|visit| (visit.id.as_str(), visit.status)).collect()
}

#[test]
fn a_piece_is_built_on_a_cold_cache_and_each_node_is_reported_once() {
    let root = tempfile::tempdir().unwrap();
    let built = built(root.path(), &["m/piece", "m"]);
    assert_eq!(statuses(&built.visits), [("m:survey", Status::Ran), ("m/piece:txt", Status::Ran)]);
    assert!(root.path().join("out/m/pieces/piece/txt/piece.txt").exists());
}

#[test]
fn a_failed_survey_fails_only_its_own_target() {
    let root = tempfile::tempdir().unwrap();
    let built = built(root.path(), &["*/piece"]);
    assert!(!built.targets["bad"].ok && built.targets["m/piece:txt"].ok);
    assert!(statuses(&built.visits).contains(&("bad:survey", Status::Failed)));
}

#[test]
fn a_dry_run_knows_the_pieces_once_the_survey_is_cached() {
    for word in ["m", "m/piece"] {
        let root = tempfile::tempdir().unwrap();
        let look = || survey(&mut open(root.path()), &[word.to_owned()]).unwrap();
        let cold = look();
        assert_eq!(cold.unknown_pieces, ["m"]);
        assert!(statuses(&cold.visits).contains(&("m:survey", Status::WouldRun)));

        built(root.path(), &["m:survey"]);
        let warm = look();
        assert!(warm.unknown_pieces.is_empty());
        assert!(statuses(&warm.visits).contains(&("m/piece:txt", Status::WouldRun)));
    }
}
