//! One test for each way in which the compiler's own kernel cache goes wrong.

use std::fs;

use mlkiln_graph::Status;

use crate::modules::{attention, attention_of};
use crate::rig::{Rig, tool};

/// Counts the kernels that are built, in `$RIG/kernels`.
const COUNTING_CMAKE: &str = r#"echo >>"$RIG/kernels"; exec "$REAL" "$@""#;

#[test]
fn a_kernel_that_is_listed_but_gone_fails_the_compile_instead_of_dropping_attention() {
    let mut rig = Rig::new();
    rig.wrap_compiler(
        r#"if [ -e "$RIG/sabotage" ]; then
             for entry in ppl/*/; do [ -d $entry ] && echo "$(basename $entry) 0" >>ppl/flag.txt && rm -r $entry; done
           fi
           exec "$REAL" "$@""#,
    );
    fs::write(rig.path("sabotage"), "").unwrap();
    let built = rig.build(&[&attention("a")], false);
    assert!(built.errors().contains("no commands for tpu.FAttention"), "{}", built.errors());

    fs::remove_file(rig.path("sabotage")).unwrap();
    assert_eq!(rig.build(&[&attention("a")], false).piece("a").status, Status::Ran);
}

#[test]
fn no_kernel_is_evicted_from_a_crowded_cache() {
    let mut rig = Rig::new();
    rig.wrap_compiler(
        r#"mkdir -p ppl/{1..300}; "$REAL" "$@"; status=$?
           for entry in ppl/{1..300}; do [ -d $entry ] || echo $entry >>"$RIG/evicted"; done
           exit $status"#,
    );
    rig.bmodel(&attention("a"), false);
    assert_eq!(rig.lines("evicted"), 0);
}

#[test]
fn a_failure_to_build_a_kernel_is_not_remembered() {
    let mut rig = Rig::new();
    rig.wrap_cmake(r#"[ -e "$RIG/mended" ] && exec "$REAL" "$@"; exit 1"#);
    let built = rig.build(&[&attention("a")], false);
    assert!(built.errors().contains("cannot build the kernel fattention"), "{}", built.errors());

    fs::write(rig.path("mended"), "").unwrap();
    rig.bmodel(&attention("a"), false);
}

#[test]
fn a_kernel_is_built_once_and_again_for_another_compiler_or_cmake() {
    let mut rig = Rig::new();
    rig.wrap_cmake(COUNTING_CMAKE);
    assert_eq!(rig.build(&[&attention("a"), &attention("b")], false).compiles(), 2);
    assert_eq!(rig.build(&[&attention("c")], false).compiles(), 1);
    assert_eq!(rig.lines("kernels"), 1);

    rig.wrap_cmake(&format!("# a later version\n{COUNTING_CMAKE}"));
    assert_eq!(rig.build(&[&attention("a")], false).compiles(), 0, "cmake is in no bmodel's key");
    rig.bmodel(&attention("d"), false);
    assert_eq!(rig.lines("kernels"), 2);

    rig.wrap_compiler(r#"exec "$REAL" "$@""#);
    assert_eq!(rig.build(&[&attention("a")], false).compiles(), 1);
    assert_eq!(rig.lines("kernels"), 3);
}

#[test]
fn a_kernel_is_one_node_for_all_pieces_and_for_builds_that_run_side_by_side() {
    let mut rig = Rig::new();
    rig.wrap_cmake(COUNTING_CMAKE);
    let builds = std::thread::scope(|scope| {
        let rig = &rig;
        [["a", "b"], ["c", "d"]]
            .map(|names| scope.spawn(move || rig.build(&names.map(attention).each_ref(), false)))
            .map(|build| build.join().unwrap())
    });
    let visits = builds.iter().flat_map(|built| &built.0);
    let kernels: Vec<_> = visits.filter(|visit| visit.id.step() == Some("kernel")).collect();
    assert_eq!(builds.each_ref().map(|built| built.compiles()), [2, 2]);
    assert_eq!(kernels.len(), 2, "one for each build");
    assert!(kernels[0].id == kernels[1].id && kernels[0].id.as_str().starts_with("t/fattention"));
    assert_eq!(kernels.iter().filter(|visit| visit.status == Status::Ran).count(), 1);
    assert_eq!(rig.lines("kernels"), 1);
}

#[test]
fn a_search_through_tiles_that_do_not_fit_ends_as_it_does_when_the_compiler_builds_them_itself() {
    let mut rig = Rig::new();
    let module = attention_of("a", 512, 16, 128);
    let ours = rig.bmodel(&module, false);
    rig.wrap_compiler(&format!(
        r#"PATH="{}/bin:${{PATH#*:}}" "$REAL" "$@" && cp ppl/flag.txt "$RIG/answers""#,
        rig.cmake.root().unwrap().display()
    ));
    assert_eq!(rig.bmodel(&module, false), ours);
    let answers = fs::read_to_string(rig.path("answers")).unwrap();
    assert!(answers.contains(" 17\n"), "every tile fitted: {answers}");
}

#[test]
fn a_damaged_kernel_is_built_again() {
    let mut rig = Rig::new();
    rig.wrap_cmake(COUNTING_CMAKE);
    let commands = |name| rig.bmodel(&attention(name), false).sections.split_off(1);
    let expected = commands("a");
    let files = walkdir::WalkDir::new(rig.path("cache")).into_iter().flatten();
    for file in files.filter(|entry| entry.file_type().is_file()) {
        let mut bytes = fs::read(file.path()).unwrap();
        if bytes.starts_with(b"\x7fELF") && bytes.len() < 1 << 20 {
            bytes[0x2000..0x6000].fill(0xC3);
            fs::write(file.path(), bytes).unwrap();
        }
    }
    assert_eq!(commands("b"), expected);
    assert_eq!(rig.lines("kernels"), 2);
}

#[test]
fn no_path_with_a_space_or_a_shell_character_reaches_the_compiler() {
    let mut rig = Rig::with_cache("my cäche; $(exit) &");
    rig.wrap_compiler(r#"env | grep -E '^(PPL|TPUC|PWD|HOME)' >>"$RIG/paths"; exec "$REAL" "$@""#);
    let moved = rig.path("my tools; `exit`");
    fs::rename(rig.tpu_mlir.root().unwrap(), &moved).unwrap();
    rig.tpu_mlir = tool("tpu_mlir", &moved, "moved");
    rig.bmodel(&attention("a"), false);
    let paths = fs::read_to_string(rig.path("paths")).unwrap();
    assert!(
        paths.contains("PPL_CACHE_PATH=") && !paths.contains([' ', ';', '$', '`', '&']),
        "{paths}"
    );
}

#[test]
fn the_compiler_sees_none_of_the_callers_variables() {
    let mut rig = Rig::new();
    rig.wrap_compiler(r#"env >"$RIG/environment"; exit 1"#);
    rig.build(&[&attention("a")], false);
    let environment = fs::read_to_string(rig.path("environment")).unwrap();
    assert!(std::env::var_os("CARGO_MANIFEST_DIR").is_some());
    assert!(environment.contains("TPUC_ROOT=") && !environment.contains("CARGO"), "{environment}");
}

#[test]
fn kernels_are_built_in_the_sandbox_too() {
    let rig = Rig { sandbox: true, ..Rig::new() };
    let built = rig.build(&[&attention("a")], false);
    match mlkiln_exec::sandbox_available() {
        Ok(()) => drop(built.bmodel("a")),
        Err(_) => assert!(built.errors().contains("Landlock"), "{}", built.errors()),
    }
}
