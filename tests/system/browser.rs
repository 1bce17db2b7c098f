//! The page of `--timings`, as Chromium lays it out.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::{Project, Running};
use serde_json::{Value, json};

/// A page around the one under test, which has no script of its own, that reports on its layout.
const PROBE: &str = include_str!("probe.html");

fn laid_out(project: &Project) -> Value {
    project.write("probe.html", PROBE);
    let mut chromium = Command::new("chromium");
    chromium.args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-sync",
    ]);
    chromium.args([
        "--disable-background-networking",
        "--disable-component-update",
        "--allow-file-access-from-files",
    ]);
    // Chromium's own sandbox refuses to start as root.
    chromium.args((project.root.metadata().unwrap().uid() == 0).then_some("--no-sandbox"));
    chromium.arg(format!("--user-data-dir={}", project.outside("profile").display()));
    chromium.arg("--dump-dom").arg(project.path("probe.html"));
    let dom = Running::start(chromium, None).finish().ok().stdout;
    let encoded =
        dom.split_once("<pre>").and_then(|(_, rest)| rest.split_once("</pre>")).unwrap().0;
    let mut parts = encoded.split('%');
    let mut bytes = parts.next().unwrap().as_bytes().to_vec();
    for part in parts {
        bytes.push(u8::from_str_radix(&part[..2], 16).unwrap());
        bytes.extend(part[2..].bytes());
    }
    serde_json::from_slice(&bytes).unwrap()
}

#[test]
fn the_page_shows_workers_the_critical_path_and_the_grid() {
    const NAME: &str = "<img src=x>\"&";
    let model = "[llm.m]\nmodel = 'model'\nseq_length = 128\nquantize = 'w4bf16'\n[llm.m.variant.w8]\nquantize = 'w8bf16'";
    let project =
        Project::new(&format!("{model}\n[task.'{NAME}']\nrun = ':'\ninputs = ['out/m.w8']"));
    Model { layers: 4, ..Model::tiny("llama") }.write(project.path("model"));
    project.build(&["m"]);
    let run = project.build(&["-j2", "--timings"]);
    let page = laid_out(&project);

    assert_eq!(
        page["rows"].as_array().unwrap().iter().collect::<HashSet<_>>(),
        [json!("m"), json!("m.w8"), json!(NAME)].iter().collect()
    );
    assert_eq!(
        [&page["lanes"], &page["bars"], &page["overlapping"], &page["foreign"]],
        [2, run.ran().len(), 0, 0]
    );
    assert_eq!(page["path"].as_array().unwrap().last().unwrap(), NAME);
    let cell = |id: &str| {
        page["cells"]
            .as_array()
            .unwrap()
            .iter()
            .find(|cell| cell[0].as_str().unwrap().contains(id))
            .unwrap()
    };
    let cells = ["m/block_1:bmodel", "m.w8/block_1:bmodel", "m.w8:combine"].map(cell);
    assert_eq!(cells.map(|cell| &cell[1]), ["cached", "linked", "ran"]);
    assert_eq!(cells.iter().map(|cell| &cell[2]).collect::<HashSet<_>>().len(), 3);
    let saved: Vec<_> = page["saved"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(Value::as_str)
        .filter(|s| s.contains("saved"))
        .collect();
    assert!(saved.len() == 2 && saved.iter().all(|figure| !figure.ends_with("0.00s")), "{saved:?}");
}
