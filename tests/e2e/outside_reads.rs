//! A task's key covers what it really read outside its folder.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use mlkiln_testkit::upstream::succeed;
use mlkiln_testkit::{Project, wait_until};

/// A project whose task `t` runs `script`, in which `$AT` is an empty folder outside the project.
fn reading(script: &str) -> Project {
    let toml = format!("[task.t]\nrun = '''{script}'''\noutputs = ['o']\nenv = ['AT']");
    let project = Project::new(&toml);
    fs::create_dir(project.outside("data")).unwrap();
    project.clone().with_env("AT", project.outside("data"))
}

/// Builds, expects `t` to run and to write `expected`, and expects the next build to run nothing.
#[track_caller]
fn runs_once(project: &Project, expected: &str) {
    project.build(&[]).ran_only(&["t"]);
    assert_eq!(project.read("out/t/o"), expected);
    let digest = mlkiln_cache::Digest::of(expected).to_string();
    assert!(project.read("out/t/mlkiln-manifest.json").contains(&digest));
    project.build(&[]).ran_only(&[]);
}

#[test]
fn a_file_that_was_read_is_in_the_key_by_any_way_to_it() {
    for script in [
        r#"cat "$AT/x" > o"#,
        r#"(cd "$AT" && cat x) > o"#,
        r#"ln -s "$AT" link; cat link/x > o; rm link"#,
        r#"exec 3< "$AT"; cat /dev/fd/3/x > o"#,
        r#"cat "/proc/self/root$AT/../data/x" > o"#,
        r#"cat 0<> "$AT/x" > o"#,
        r#"ln -s "$AT/x" o"#,
        r#"ln -s "$AT" link; ln -s link/x o"#,
    ] {
        let project = reading(script);
        project.write("../data/x", "1");
        runs_once(&project, "1");
        project.write("../data/unread", "");
        project.write("../data/x", "1");
        project.build(&[]).ran_only(&[]);
        project.write("../data/x", "2");
        let explained = project.run(&["explain", "t"]).ok().stdout;
        assert!(explained.contains("/data/x changed"), "{script}: {explained}");
        runs_once(&project, "2");
        project.write("../data/x", "1");
        project.build(&[]).ran_only(&[]);
    }
}

#[test]
fn an_output_that_links_to_a_folder_follows_its_names_and_contents() {
    for (script, outputs) in [
        (r#"ln -s "$AT" o"#, "['o']"),
        (r#"ln -s "$AT" o"#, "['o*']"),
        (r#"cp -rs "$AT" o"#, "['o']"),
    ] {
        let project = reading(script);
        project.edit("Build.toml", "['o']", outputs);
        for (name, content) in [("x", "1"), ("x", "2"), ("y", "3")] {
            project.write(format!("../data/{name}"), content);
            project.build(&[]).ran_only(&["t"]);
            assert_eq!(project.read(format!("out/t/o/{name}")), content);
            project.build(&[]).ran_only(&[]);
        }
    }
}

#[test]
fn an_output_cannot_link_to_a_delivered_file_or_to_nothing() {
    let project = reading(r#"mkdir o; ln -s "$AT/x" o/link"#);
    project.try_build(&[]).exits(1).says("`o/link` is a link to nothing");
    project.write("out/old/x", "");
    symlink(project.path("out/old/x"), project.outside("data/x")).unwrap();
    project.try_build(&[]).exits(1).says("it used out/old/x");
}

#[test]
fn a_build_with_nothing_to_do_does_not_download_the_list_of_what_was_read() {
    let project = reading(r#"cat "$AT"/* > o"#);
    let url = format!("file://{}", project.outside("shared").display());
    let build = || project.build(&["--remote-cache", &url]);
    (0..500).for_each(|number| project.write(format!("../data/{number:0200}"), ""));
    for version in ["1", "2"] {
        project.write(format!("../data/{version}"), version);
        build().ran_only(&["t"]);
        let downloaded = build().ran_only(&[]).report["remote"]["downloaded_bytes"].take();
        assert!(downloaded.as_u64().unwrap() < 2000, "{downloaded}");
    }
    // Such a build still finds out that the remote has been emptied.
    fs::remove_dir_all(project.outside("shared/cas")).unwrap();
    build().ran_only(&[]);
    let mut elsewhere = project.clone();
    elsewhere.cache = project.outside("empty cache");
    elsewhere.build(&["--remote-cache", &url]).ran_only(&[]);
}

#[test]
fn a_static_program_is_observed_too() {
    let project = reading(r#""$AT/first-byte" "$AT/x" > o"#);
    let source =
        "#include <stdio.h>\nint main(int n, char **a) { putchar(getc(fopen(a[1], \"r\"))); }";
    project.write("main.c", source);
    let mut compile = Command::new("cc");
    succeed(
        compile
            .arg("-static")
            .arg(project.path("main.c"))
            .arg("-o")
            .arg(project.outside("data/first-byte")),
    );
    for content in ["1", "2"] {
        project.write("../data/x", content);
        runs_once(&project, content);
    }
}

#[test]
fn what_was_looked_for_listed_or_linked_is_in_the_key() {
    let project = reading(r#"if [ -e "$AT/x" ]; then echo yes; fi > o"#);
    runs_once(&project, "");
    project.write("../data/x", "");
    runs_once(&project, "yes\n");

    let project = reading(r#"ls "$AT" > o"#);
    runs_once(&project, "");
    project.write("../data/x", "");
    runs_once(&project, "x\n");

    let project = reading(r#"(cd "$AT/latest" && cat x) > o"#);
    for version in ["1", "2"] {
        project.write(format!("../data/{version}/x"), version);
        let _ = fs::remove_file(project.outside("data/latest"));
        symlink(version, project.outside("data/latest")).unwrap();
        runs_once(&project, version);
    }
}

#[test]
fn a_later_program_and_its_interpreter_are_in_the_key() {
    let project = reading(r#"cd . && "$AT/gen" > o"#);
    project.write_script("../data/gen", "echo 1");
    runs_once(&project, "1\n");
    fs::copy("/bin/echo", project.outside("data/interpreter")).unwrap();
    let line = format!("#!{}\n", project.outside("data/interpreter").display());
    project.write("../data/gen", &line);
    runs_once(&project, &format!("{}\n", project.outside("data/gen").display()));
    fs::copy("/bin/cat", project.outside("data/interpreter")).unwrap();
    runs_once(&project, &line);
}

#[test]
fn an_equal_tool_in_another_place_reads_the_files_of_that_place() {
    let project = reading("gen > o");
    for place in ["a", "b"] {
        project.write_script(format!("../data/{place}/bin/gen"), r#"cat "${0%/*}/../x""#);
        project.write(format!("../data/{place}/x"), place);
        let path = format!("{}/{place}/bin:/usr/bin:/bin", project.outside("data").display());
        runs_once(&project.clone().with_env("PATH", path), place);
    }
}

#[test]
fn what_a_task_writes_outside_does_not_rerun_it() {
    let project = reading(
        r#"ls "$AT" > o; echo ran >> "$AT/log"; mkdir -p "$AT/kept"
           [ -e "$AT/kept/x" ] || echo made > "$AT/kept/x"; cat "$AT/kept/x" >> o"#,
    );
    runs_once(&project, "made\n");
    fs::remove_dir_all(project.outside("data/kept")).unwrap();
    fs::remove_file(project.outside("data/log")).unwrap();
    project.build(&[]).ran_only(&[]);
    project.write("../data/other", "");
    runs_once(&project, "other\nmade\n");
}

#[test]
fn a_result_is_not_reused_if_a_file_changed_while_it_was_made() {
    let project = reading(
        r#"cat "$AT/x" > o; touch "$AT/started"; until [ -e "$AT/open" ]; do sleep 0.02; done"#,
    );
    project.write("../data/x", "1");
    let running = project.start_build(&[]);
    wait_until("the task has started", || project.outside("data/started").exists());
    project.write("../data/x", "22");
    project.write("../data/open", "");
    running.finish().ok().says("/data/x changed while it ran");
    runs_once(&project, "22");
}

#[test]
fn a_task_that_reads_a_pipe_runs_every_time_and_says_why() {
    let project = reading(r#"exec 3<> "$AT/pipe"; touch o"#);
    succeed(Command::new("mkfifo").arg(project.outside("data/pipe")));
    for _ in 0..2 {
        project.build(&[]).ran_only(&["t"]).says("will run again").says("pipe or device");
    }
    assert!(project.run(&["explain", "t"]).ok().stdout.contains("cannot be reused"));
}

#[test]
fn a_read_in_out_fails_with_the_line_to_add() {
    let project = Project::new(
        "[task.a]\nrun = 'echo a > o'\noutputs = ['o']\n\
         [task.t]\nrun = 'cat \"$AT/out/a/o\"'\nenv = ['AT']",
    );
    let project = project.clone().with_env("AT", &project.root);
    project.try_build(&["t"]).exits(1).says(r#"inputs = ["out/a/o"]"#);
    project.build(&["a"]);
    project.try_build(&["t"]).exits(1).says(r#"inputs = ["out/a/o"]"#);
}

#[test]
fn a_copy_of_a_project_that_names_the_original_depends_on_the_original() {
    let original = Project::new("");
    let toml =
        format!("[task.t]\nrun = 'cat \"{}/x\" > o'\noutputs = ['o']", original.root.display());
    original.write("Build.toml", &toml);
    let copy = original.sibling("copy", &toml);
    original.write("x", "1");
    copy.write("x", "1");
    runs_once(&original, "1");
    original.write("x", "2");
    runs_once(&copy, "2");
}

/// Gives `project` a virtual environment with the module `installed`, and an editable install of
/// `src/edited.py`. Returns the project with that environment active, and the module's path.
fn with_environment(project: Project) -> (Project, std::path::PathBuf) {
    let venv = project.path(".venv");
    succeed(Command::new("python3").args(["-m", "venv", "--without-pip"]).arg(&venv));
    let lib = venv.join("lib").read_dir().unwrap().next().unwrap().unwrap().path();
    let module = lib.join("site-packages/installed.py");
    project.write(&module, "VALUE = 1\n");
    project.write(module.with_file_name("src.pth"), project.path("src").to_str().unwrap());
    project.write("src/edited.py", "VALUE = 10\n");
    let path = format!("{}/bin:/usr/bin:/bin", venv.display());
    (project.with_env("PATH", path), module)
}

#[test]
fn a_task_in_a_virtual_environment_is_shared_until_a_module_is_edited() {
    let toml = "[task.t]\noutputs = ['o']\n\
        run = 'python -c \"import installed, edited; print(installed.VALUE + edited.VALUE)\" > o'";
    let base = Project::new("");
    let remote = base.outside("remote");
    fs::create_dir(&remote).unwrap();
    let machine = |name: &str| {
        let mut project = base
            .sibling(name, toml)
            .with_env("MLKILN_REMOTE_CACHE", format!("file://{}", remote.display()));
        project.cache = base.outside(&format!("{name}-cache"));
        with_environment(project)
    };
    let (first, first_module) = machine("first");
    runs_once(&first, "11\n");
    assert!(first.path("src/__pycache__").exists());

    let (second, module) = machine("second");
    assert_eq!(second.build(&[]).with_status("downloaded"), ["t"]);
    second.write(&module, "VALUE = 200\n");
    assert!(second.run(&["explain", "t"]).ok().stdout.contains("installed.py changed"));
    runs_once(&second, "210\n");
    // Here Python has read the bytecode of `edited`, and not its source.
    second.write(&module, "VALUE = 3000\n");
    runs_once(&second, "3010\n");
    second.write("src/edited.py", "VALUE = 1\n");
    runs_once(&second, "3001\n");

    let (third, module) = machine("third");
    third.write(&module, "VALUE = 3000\n");
    assert_eq!(third.build(&[]).with_status("downloaded"), ["t"]);
    assert_eq!(third.read("out/t/o"), "3010\n");
    // A machine that has a result of its own finds a newer one too.
    first.write(&first_module, "VALUE = 3000\n");
    first.write("src/edited.py", "VALUE = 1\n");
    assert_eq!(first.build(&[]).with_status("downloaded"), ["t"]);
    assert_eq!(first.read("out/t/o"), "3001\n");
}
