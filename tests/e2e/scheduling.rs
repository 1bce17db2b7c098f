//! What runs beside what.

use mlkiln_testkit::{Project, Run};

/// The most nodes that ran at one moment, by the trace.
fn most_at_once(project: &Project) -> u64 {
    let trace: serde_json::Value =
        serde_json::from_str(&project.read("out/mlkiln-trace.json")).unwrap();
    trace["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|event| event["tid"].as_u64())
        .max()
        .unwrap()
}

fn build(project: &Project, arguments: &[&str]) -> Run {
    project.build(&[arguments, &["--timings"]].concat())
}

#[test]
fn jobs_run_side_by_side_up_to_the_limit() {
    // Each task ends only when three have started.
    let toml = "[task.t]\nrun = 'touch \"$AT/$N\"; until [ $(ls \"$AT\" | wc -l) -ge 3 ]; do sleep 0.02; done'\n\
                timeout = 120\n[task.t.matrix]\nenv.N = [1, 2, 3, 4, 5, 6]";
    let project = Project::new(toml);
    std::fs::create_dir(project.outside("started")).unwrap();
    build(&project, &["-j3", "--set", &format!("env.AT={}", project.outside("started").display())]);
    assert_eq!(most_at_once(&project), 3);
}

#[test]
fn recorded_peaks_keep_nodes_apart_that_would_not_fit_together() {
    let toml = "[task.t]\nrun = 'dd if=/dev/zero of=/dev/null bs=120M count=1; sleep 0.2'\ninputs = ['in']\n\
                [task.t.matrix]\nenv.N = [1, 2, 3]";
    let project = Project::new(toml);
    project.write("in", "1");
    assert!(build(&project, &["-j3"]).node("t.N-1")["peak_memory"].as_u64().unwrap() > 120 << 20);
    project.write("in", "2");
    assert_eq!(build(&project, &["-j3", "--memory", "200MB"]).ran().len(), 3);
    assert_eq!(most_at_once(&project), 1);
}

#[test]
fn the_longest_chain_starts_first() {
    let task = |name, inputs| {
        format!(
            "[task.{name}]\nrun = 'echo {name} >> \"$AT/order\"'\nenv = ['AT']\ninputs = [{inputs}]\n"
        )
    };
    let project = Project::new(
        &[
            task("lone", ""),
            task("first", ""),
            task("second", "'out/first'"),
            task("third", "'out/second'"),
        ]
        .concat(),
    );
    project.clone().with_env("AT", &project.root).build(&["-j1"]);
    assert!(project.read("order").starts_with("first\nsecond\n"));
}

#[test]
fn a_chain_of_thousands_is_planned_without_recursion() {
    let link = |n| format!("[task.t{n}]\nrun = ':'\ninputs = ['out/t{}']\n", n + 1);
    let project =
        Project::new(&((0..20_000).map(link).collect::<String>() + "[task.t20000]\nrun = ':'"));
    project.run(&["plan", "t0"]).ok().says("1 would run, 20000 may run");
}

#[test]
fn a_project_that_was_never_built_is_timed_by_its_kinds_estimates() {
    let project = Project::new("[task.a]\nrun = ':'\n[task.b]\nrun = ':'\ninputs = ['out/a']");
    let plan = project.run(&["plan", "-j2", "--json"]).ok().json();
    assert_eq!((&plan["would_run"], &plan["may_run"]), (&1.into(), &1.into()));
    assert_eq!(plan["estimated_seconds"].as_f64(), Some(0.2));
}
