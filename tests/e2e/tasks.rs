//! `[task.*]`: what is in a task's key, and what it sees.

use mlkiln_testkit::Project;

const CHAIN: &str = r#"
[task.upper]
run = "tr a-z A-Z < in.txt > o"
inputs = ["in.txt"]
outputs = ["o"]

[task.count]
run = "wc -c < out/upper/o > o"
inputs = ["out/upper/o"]
outputs = ["o"]
"#;

#[test]
fn an_unchanged_output_stops_a_rebuild_from_spreading() {
    let project = Project::new(CHAIN);
    project.write("in.txt", "abc");
    project.build(&[]).ran_only(&["upper", "count"]);
    project.build(&[]).ran_only(&[]);
    project.write("in.txt", "ABC");
    project.build(&[]).ran_only(&["upper"]);
    project.write("in.txt", "abcd");
    project.build(&[]).ran_only(&["upper", "count"]);
    assert_eq!(project.read("out/upper/o") + &project.read("out/count/o"), "ABCD4\n");
}
