//! A C compiler is keyed on what it really runs and reads.

use std::fs;
use std::process::Command;

use mlkiln_testkit::Project;
use mlkiln_testkit::upstream::succeed;

use crate::c_models::{with_module, write_layer};

const OBJECTS: &[&str] = &["m:object", "m:weights"];
const CHECK: &str = "check = { inputs = ['x.npy'], expected = ['y.npy'] }";

/// A target whose compiler is the script `wrap`, which calls the script `inner`, which holds `line`.
/// `$here` is the project's folder there.
fn wrapped(keys: &str, line: &str) -> Project {
    let project = with_module("", &format!("compiler = './wrap'\n{keys}"));
    write_layer(&project, 1.0);
    project.write_script("wrap", "exec \"${0%/*}/inner\" \"$@\"");
    set_inner(&project, line);
    project
}

fn set_inner(project: &Project, line: &str) {
    project.write_script("inner", &format!("here=${{0%/*}}\n{line}"));
}

fn object(project: &Project) -> Vec<u8> {
    fs::read(project.path("out/m/m.o")).expect("it was delivered")
}

#[test]
fn a_flag_that_a_script_behind_the_compiler_gains_recompiles() {
    let project = wrapped("build = 'object'\nprofile = 'portable'", "cc \"$@\"");
    project.build(&[]);
    project.build(&[]).ran_only(&[]);
    let optimised = object(&project);
    set_inner(&project, "cc \"$@\" -O0");
    assert!(project.build(&[]).ran().contains(&"m:object"));
    assert_ne!(object(&project), optimised);
}

/// The script plays another processor, by changing what `native` comes to.
#[cfg(target_arch = "x86_64")]
#[test]
fn native_is_keyed_as_the_processor_that_it_stands_for() {
    let keys = "profile = 'portable'\nbuild = 'object'\nflags = ['-march=native']";
    let project = wrapped(keys, "cc \"$@\"");
    project.build(&[]);
    project.build(&[]).ran_only(&[]);
    let swap =
        "for a; do shift; [ \"$a\" = -march=native ] && a=-march=k8; set -- \"$@\" \"$a\"; done";
    set_inner(&project, &format!("{swap}\ncc \"$@\""));
    project.build(&[]).ran_only(OBJECTS);
}

#[test]
fn a_header_that_changes_or_newly_shadows_another_recompiles() {
    let project =
        wrapped("profile = 'portable'\nbuild = 'object'", "cc -I\"$here/my headers\" \"$@\"");
    fs::create_dir(project.path("my headers")).unwrap();
    project.build(&[]);
    project.write("my headers/unused.h", "#error\n");
    project.build(&[]).ran_only(&[]);
    let mut before = object(&project);
    for value in [1, 2] {
        let header = format!("#include_next <stdint.h>\nconst int mark = {value};\n");
        project.write("my headers/stdint.h", format!("#pragma once\n{header}"));
        project.build(&[]).ran_only(OBJECTS);
        assert_ne!(object(&project), before);
        before = object(&project);
    }
}

#[test]
fn a_new_linker_or_library_links_again_and_compiles_nothing() {
    let keys = format!("profile = 'portable'\n{CHECK}");
    let project = wrapped(&keys, "cc -B\"$here/bin/\" \"$@\" -L\"$here/lib\" -lextra");
    project.write("lib/libextra.a", "/* An empty linker script. */\n");
    fs::create_dir(project.path("bin")).unwrap();
    project.build(&[]);
    project.build(&[]).ran_only(&[]);
    for script in ["exec ld \"$@\"", "exec ld -s \"$@\""] {
        project.write_script("bin/ld", script);
        let run = project.build(&[]);
        assert!(run.ran().contains(&"m:program") && !run.ran().contains(&"m:object"));
    }
    project.write("lib/libextra.a", "junk");
    project.try_build(&[]).exits(1).says("m:program");
}

#[test]
fn a_shared_library_of_the_compiler_that_changes_recompiles() {
    let project = with_module("", "compiler = './wrap'\nprofile = 'portable'\nbuild = 'object'");
    write_layer(&project, 1.0);
    let cc = |arguments: &str| {
        succeed(Command::new("cc").args(arguments.split(' ')).current_dir(&project.root))
    };
    // Only the library knows what is added to the object, so `-###` and `-E` show nothing of it.
    project.write(
        "wrap.c",
        "#include <string.h>\n#include <unistd.h>
        extern const char *mark;
        int main(int count, char **words) {
          char *all[256] = {0};
          memcpy(all, words, count * sizeof *all);
          all[0] = \"cc\";
          for (int i = 0; i < count; i++) if (!strcmp(words[i], \"model.o\")) all[count] = (char *)mark;
          return execvp(\"cc\", all);
        }",
    );
    let set_library = |value: u8| {
        project.write("mark.c", format!("const char *mark = \"-Wa,--defsym,mark={value}\";"));
        cc("-shared -fPIC mark.c -o libmark.so");
    };
    set_library(1);
    cc("wrap.c -L. -lmark -Wl,-rpath,$ORIGIN -o wrap");
    project.build(&[]);
    project.build(&[]).ran_only(&[]);
    let before = object(&project);
    set_library(2);
    project.run(&["explain", "m"]).ok().says("libmark.so");
    project.build(&[]).ran_only(OBJECTS);
    assert_ne!(object(&project), before);
}

#[test]
fn what_a_script_behind_the_compiler_does_to_the_object_recompiles() {
    let project = wrapped("profile = 'portable'\nbuild = 'object'", "cc \"$@\"");
    project.build(&[]);
    let before = object(&project);
    set_inner(&project, "cc \"$@\" && if [ -f model.o ]; then strip model.o; fi");
    project.build(&[]).ran_only(OBJECTS);
    assert_ne!(object(&project), before);
}

#[test]
fn two_checkouts_at_different_paths_have_equal_keys() {
    let keys = format!("profile = 'portable'\nbuild = 'library'\n{CHECK}");
    let first = wrapped(&keys, "cc -B\"$here/bin/\" -include \"$here/extra.h\" \"$@\"");
    first.write("extra.h", "#define EXTRA 1\n");
    first.write_script("bin/as", "exec as \"$@\"");
    first.build(&[]);
    let second = first.sibling("another checkout", "");
    succeed(Command::new("cp").arg("-R").arg(first.path(".")).arg(&second.root));
    fs::remove_dir_all(second.path("out")).unwrap();
    second.build(&[]).ran_only(&[]);
    second.write("extra.h", "#define EXTRA 2\n");
    assert!(second.build(&[]).ran().contains(&"m:object"));
}

#[test]
fn a_script_that_hides_what_it_runs_is_refused() {
    let project = wrapped("profile = 'portable'\nbuild = 'object'", "cc \"$@\" 2>/dev/null");
    project.try_build(&[]).exits(1).says("lists no commands for `-###`");
}

#[test]
fn a_wrong_flag_gets_the_compilers_own_message() {
    let project = wrapped("build = 'object'\nflags = ['-fno-such-flag']", "cc \"$@\"");
    let run = project.try_build(&[]).exits(1).says("-fno-such-flag");
    assert!(!run.stderr.contains("unnoticed"), "{}", run.stderr);
}

#[test]
fn the_files_that_flags_name_are_found_in_the_project_and_are_in_the_key() {
    for (flags, file) in [
        ("'-include', 'extra.h'", "extra.h"),
        ("'-Imy headers', '-include', 'found.h'", "my headers/found.h"),
        ("'@options'", "options"),
        ("'@outer'", "my headers/found.h"),
    ] {
        let project = with_module("", &format!("build = 'object'\nflags = ['-O0', {flags}]"));
        project.write("outer", "'-Imy headers'\r\n@inner\r\n");
        project.write("inner", "-include found.h");
        write_layer(&project, 1.0);
        let start = if file == "options" { "-DMARK=" } else { "#define MARK " };
        for value in [1, 2] {
            project.write(file, format!("{start}{value}\n"));
            assert!(project.build(&[]).ran().contains(&"m:object"), "{flags}");
        }
        project.build(&[]).ran_only(&[]);
    }
}

#[test]
fn the_linkers_files_are_found_in_the_project_however_they_are_passed() {
    for flags in [
        "'-Wl,--version-script,v.map'",
        "'-Xlinker', '--version-script', '-Xlinker', 'v.map'",
        "'-Wl,--version-script', '-Wl,v.map'",
        "'-Wl,extra.ld'",
    ] {
        let project = with_module("", &format!("build = 'shared'\nflags = ['-O0', {flags}]"));
        write_layer(&project, 1.0);
        for value in [1, 2] {
            project.write("v.map", format!("V{value} {{ global: *; }};\n"));
            project.write("extra.ld", format!("mark = {value};\n"));
            assert!(project.build(&[]).ran().contains(&"m:shared"), "{flags}");
        }
    }
}

#[test]
fn a_file_of_arguments_that_names_itself_or_lacks_a_quote_is_refused() {
    let project = with_module("", "build = 'object'\nflags = ['@options']");
    write_layer(&project, 1.0);
    for (text, message) in [("@options", "names itself"), ("'-DA", "lacks a closing quote")] {
        project.write("options", text);
        project.try_build(&[]).exits(2).says(message);
    }
}

#[test]
fn a_file_that_a_linker_script_includes_is_in_the_key() {
    let project = with_module("", "");
    let [outer, inner] = ["outer.ld", "inner.ld"].map(|name| project.path(name));
    let keys = format!("profile = 'portable'\nflags = ['-Wl,{}']\n{CHECK}", outer.display());
    project.write("Build.toml", format!("[c.m]\nmodel = 'm.mlir'\n{keys}"));
    write_layer(&project, 1.0);
    project.write("outer.ld", format!("INCLUDE \"{}\"\n", inner.display()));
    for value in [1, 2] {
        project.write("inner.ld", format!("mark = {value};\n"));
        assert!(project.build(&[]).ran().contains(&"m:program"));
    }
    project.build(&[]).ran_only(&[]);
}

#[test]
fn flags_cannot_read_a_delivered_folder() {
    let project = with_module("", "build = 'object'\nflags = ['-Iout/m']");
    write_layer(&project, 1.0);
    project.try_build(&[]).exits(2).says("-Iout/m");
}
