//! The pages of `--timings` and `eval --html`, as Chromium lays them out.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::{Project, Running, tokenizer};
use serde_json::{Value, json};

/// What `probe` reports: a page around the one under test, which has no script of its own.
fn laid_out(project: &Project, probe: &str) -> Value {
    project.write("probe.html", probe);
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
    let page = laid_out(&project, include_str!("timings_probe.html"));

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

#[test]
fn the_comparison_plots_each_variant_where_its_figures_say() {
    const NAME: &str = "<img src=x>&";
    let project = Project::new(&format!(
        "[llm.m]\nmodel = 'model'\nseq_length = 32\nquantize = 'w4bf16'\n\
         [llm.'{NAME}']\nmodel = 'model'\nseq_length = 32\nquantize = 'bf16'"
    ));
    Model::tiny("llama").write(project.path("model"));
    tokenizer::write(project.path("model"));
    project.write("text.txt", "The kiln is fired at dawn, and by noon the glaze has run.");
    project.run(&["eval", "--html", "text.txt"]).exits(2).says("would overwrite");
    let run = project.run(&["eval", "--text", "text.txt", "--tokens", "32", "--html"]).ok();
    assert_eq!(run.stdout.lines().filter(|row| row.ends_with('*')).count(), 2, "{}", run.stdout);
    let page = laid_out(&project, include_str!("comparison_probe.html"));

    assert_eq!(page["names"], json!(["m", NAME]));
    assert_eq!(page["captions"], json!(["KL against speed", "KL against size", "Error by layer"]));
    assert_eq!([&page["outside"], &page["foreign"], &page["lines"]], [0, 0, 2]);
    // Four bits are worse, faster and smaller. On the page, y grows downwards.
    let place =
        |plot: usize, row: usize, side: usize| page["points"][plot][row][side].as_f64().unwrap();
    assert!(place(0, 0, 1) < place(0, 1, 1) && place(0, 0, 0) > place(0, 1, 0), "{page}");
    assert!(place(1, 0, 0) < place(1, 1, 0), "{page}");
}
