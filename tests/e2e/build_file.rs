//! Build.toml: its forms, and what its mistakes are told.

use mlkiln_testkit::Project;

const TASK: &str = "[task.t]\nrun = 'echo $A $B > o'\noutputs = ['o']\n";

fn names(project: &Project) -> Vec<String> {
    let list = project.run(&["list", "--json"]).ok().json();
    list["targets"]
        .as_array()
        .unwrap()
        .iter()
        .map(|target| target["name"].as_str().unwrap().into())
        .collect()
}

#[test]
fn each_mistake_is_named_with_its_line_before_anything_runs() {
    let llm = "[llm.m]\nmodel = 'm'\n";
    let cases = [
        ("[task.a]\nrun = 'true'\nouputs = []".to_owned(), 3, "did you mean `outputs`?"),
        ("[tasks.a]\nrun = 'true'".into(), 1, "did you mean `task`?"),
        ("[task]\nrun = 'true'".into(), 2, "give the table a name"),
        ("[task.a]\noutputs = []".into(), 1, "`a` needs `run`"),
        ("[task.a]\nrun = 7".into(), 2, "`run` must be a string, or a list"),
        ("[task.a]\nrun = “true”".into(), 2, "use straight quotes"),
        ("[task.a]\nrun = 'true'\nrun = 'true'".into(), 3, "duplicate key"),
        ("[task.'../a']\nrun = 'true'".into(), 1, "cannot be the name of a target"),
        ("[task.a]\nrun = 'no-such-program x'".into(), 2, "`no-such-program` was not found"),
        ("[task.a]\nrun = 'true'\ninputs = ['Biuld.toml']".into(), 3, "did you mean `Build.toml`?"),
        ("[task.a]\nrun = 'true'\ninputs = ['*.c']".into(), 3, "no file matches `*.c`"),
        ("[task.a]\nrun = 'true'\ninputs = ['out/frist/o']".into(), 3, "did you mean `first`?"),
        ("[task.a]\nrun = 'true'\ninputs = ['out/first/x']".into(), 3, "`first` has no output `x`"),
        ("[task.a]\nrun = 'true'\ninputs = ['../x']".into(), 3, "`../x` does not exist"),
        ("[task.a]\nrun = 'true'\noutputs = ['${A}']".into(), 3, "`${A}` is not set"),
        ("[task.a]\nrun = 'true'\nenv = ['$A']".into(), 3, "cannot be a variable's name"),
        ("[task.a]\nrun = 'true'\nenv = ['A, B']".into(), 3, "cannot be a variable's name"),
        ("[task.a]\nrun = 'true'\nsecrets = ['A=b']".into(), 3, "takes only names"),
        ("[task.a]\nrun = 'true'\nenv = ['A']\nsecrets = ['A']".into(), 4, "both `env` and `secrets` name A"),
        ("[task.a]\nrun = 'true'\noutputs = ['x/../../y']".into(), 3, "not a path inside the project"),
        ("[task.a]\nrun = 'true'\noutputs = ['x', './x']".into(), 3, "two outputs would be delivered to out/a/x"),
        ("[task.a]\nrun = 'true'\noutputs = ['x', 'x/y']".into(), 3, "two outputs would be delivered"),
        ("[task.a]\nrun = 'true'\n[task.a.variant.b]\n[task.'a.b']\nrun = 'true'".into(), 4, "two targets are named `a.b`"),
        ("[task.a]\nrun = 'true'\ninputs = ['out/b']\n[task.b]\nrun = 'true'\ninputs = ['out/a']".into(), 6, "cycle: a -> b -> a"),
        ("[task.a]\nrun = 'true'\ninputs = ['out/a/o']".into(), 3, "cycle: a -> a"),
        (format!("{llm}seq_length = 0"), 3, "must be a whole number from 1"),
        (format!("{llm}seq_lenght = 8"), 3, "did you mean `seq_length`?"),
        (format!("{llm}seq_length = 8\nchip = 'bm1648x'"), 4, "did you mean `bm1684x`?"),
        (format!("{llm}[llm.m.matrix]\nseq_length = 8"), 4, "must be a list of values"),
        (format!("{llm}[llm.m.matrix]\nseq_length = [8]\nexclude = [{{ seq_length = 9 }}]"), 5, "no such `seq_length` to exclude"),
        ("[llm.qwen2.5]\nmodel = 'm'".into(), 1, "quote it"),
    ];
    for (toml, line, message) in cases {
        let project =
            Project::new(&format!("{toml}\n[task.first]\nrun = 'touch o'\noutputs = ['o']\n"));
        let run = project
            .try_build(&[])
            .exits(2)
            .says(message)
            .says(&format!("Build.toml:{line}:"))
            .ran_only(&[]);
        assert_eq!(run.report["ok"], false);
        assert!(!project.path("out").exists(), "{toml}");
    }
}

#[test]
fn a_matrix_makes_a_target_per_combination_but_for_exclusions() {
    let matrix = "[task.t.matrix]\nenv.A = [1, 2]\nenv.B = ['x', 'y']\nexclude = [{ env = { A = 2, B = 'x' } }]\n";
    let project = Project::new(&format!("{TASK}{matrix}[task.t.variant.plain]\n"));
    assert_eq!(names(&project), ["t.A-1.B-x", "t.A-1.B-y", "t.A-2.B-y", "t.plain"]);
    project.build(&["t.A-1.*"]).ran_only(&["t.A-1.B-x", "t.A-1.B-y"]);
    project.build(&["t"]).ran_only(&["t.A-2.B-y", "t.plain"]);
    assert_eq!(project.read("out/t.A-2.B-y/o"), "2 y\n");
    project.try_build(&["t.plane"]).exits(2).says("did you mean `t.plain`?");
}

#[test]
fn a_table_that_only_its_variants_complete_is_no_target() {
    let project = Project::new("[task.t]\noutputs = []\n[task.t.variant.a]\nrun = 'true'");
    assert_eq!(names(&project), ["t.a"]);
}

#[test]
fn a_variants_table_merges_with_its_bases() {
    let variants = "env = { A = 1, B = 2 }\nvariant.b.env.B = 3\nvariant.none.env = {}";
    let project = Project::new(&format!("{TASK}{variants}"));
    project.build(&[]);
    let outputs = ["t", "t.b", "t.none"].map(|name| project.read(format!("out/{name}/o")));
    assert_eq!(outputs, ["1 2\n", "1 3\n", "\n"]);
}

#[test]
fn set_names_the_kind_that_lacks_the_key() {
    let project = Project::new(&format!("{TASK}[llm.m]\nmodel = 'm'\nseq_length = 8"));
    let run = project.try_build(&["--set", "t.quantize=int8"]).exits(2);
    let run = run.says("`t` is a [task], which has no key `quantize`");
    assert!(!run.stderr.contains("did you mean"));
}

#[test]
fn included_files_share_the_defaults() {
    let project = Project::new(
        "include = ['models/*.toml']\n[defaults.task]\noutputs = ['o']\nenv = { A = 'shared' }",
    );
    project.write("models/a.toml", "[task.a]\nrun = 'echo $A > o'");
    project.write("models/b.toml", "[task.b]\nrun = 'echo $A > o'\nenv = { A = 'own' }");
    project.build(&[]);
    assert_eq!(project.read("out/a/o") + &project.read("out/b/o"), "shared\nown\n");
    project.write("models/b.toml", "[task.b]\nrnu = ''");
    project.try_build(&[]).exits(2).says("models/b.toml:2:");
}

#[test]
fn set_overrides_all_targets_or_one() {
    let project = Project::new(&format!(
        "{TASK}[task.t.variant.v]\n[task.u]\nrun = 'echo $A > o'\noutputs = ['o']"
    ));
    project.build(&[
        "--set",
        "env.A=all",
        "--set",
        "t.v.env.B=7",
        "--set",
        "task.u.run=echo $A, u > o",
    ]);
    assert_eq!(
        ["t", "t.v", "u"].map(|name| project.read(format!("out/{name}/o"))),
        ["all\n", "all 7\n", "all, u\n"]
    );
    project.try_build(&["--set", "rnu=x"]).exits(2).says("did you mean `run`?");
    project.try_build(&["--set", "timeout=soon"]).exits(2).says("`timeout` must be a time");
}

#[test]
fn files_as_editors_save_them_have_the_same_keys() {
    let text = "[task.t]\nrun = '''\necho é > o\necho b >> o\n'''\noutputs = ['o']\n";
    let project = Project::new(text);
    project.build(&[]);
    let utf16: Vec<_> =
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for form in
        [format!("\u{feff}{text}").into_bytes(), text.replace('\n', "\r\n").into_bytes(), utf16]
    {
        project.write("Build.toml", form);
        project.build(&[]).ran_only(&[]);
    }
}

#[test]
fn values_as_people_type_them_are_normalised() {
    let settings = |values: &str| {
        Project::new(&format!("[llm.m]\nmodel = 'm'\n{values}"))
            .run(&["list", "--json"])
            .ok()
            .stdout
    };
    assert_eq!(
        settings(
            "seq_length = '256'\nchip = 'BM1684X'\nquantize = ' W4BF16'\nmax_pixels = '672, 896'\nsymmetric = 'True'"
        ),
        settings(
            "seq_length = 256\nchip = 'bm1684x'\nquantize = 'w4bf16'\nmax_pixels = [672, 896]\nsymmetric = true"
        ),
    );
}

#[test]
fn a_tilde_is_the_home_folder() {
    let project = Project::new("include = '~/more.toml'");
    project.write("../home/more.toml", TASK);
    assert_eq!(names(&project.clone().with_env("HOME", project.outside("home"))), ["t"]);
}

#[test]
fn the_project_is_found_from_a_subfolder_and_by_name() {
    let project = Project::new(TASK);
    project.write("deep/er/file", "");
    let from = |folder| {
        let mut elsewhere = project.clone();
        elsewhere.root = folder;
        elsewhere
    };
    from(project.path("deep/er")).build(&[]).ran_only(&["t"]);
    from(project.outside("")).build(&["-C", "my projèct"]).ran_only(&[]);
    from(project.outside("")).try_build(&[]).exits(2).says("there is no Build.toml");
    assert!(project.path("out/t/o").exists());
}

#[test]
fn absurd_sizes_are_refused() {
    let axis: Vec<_> = (0..1000).collect();
    let matrix = format!("{TASK}[task.t.matrix]\nenv.A = {axis:?}\nenv.B = {axis:?}");
    Project::new(&matrix).try_build(&[]).exits(2).says("more than the limit");
    Project::new(&format!("a = {}", "[".repeat(100_000))).try_build(&[]).exits(2).says("recurs");
    Project::new(&format!("[{}b]", "a.".repeat(100_000))).try_build(&[]).exits(2);
    let project = Project::new("");
    std::fs::File::create(project.path("Build.toml")).unwrap().set_len(1 << 40).unwrap();
    project.try_build(&[]).exits(2).says("larger than the limit");
}
