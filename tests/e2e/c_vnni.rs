//! The kernels for VNNI, on any processor with AVX2.

#![cfg(target_arch = "x86_64")]

use std::fs;
use std::path::Path;
use std::process::Command;

use mlkiln_c::{Generated, Options, Profile, Trial, Weights, execute, generate};
use mlkiln_testkit::upstream::succeed;

use crate::c_models::STRICT;
use crate::c_product_cases::{deep_module, module};

/// `vpdpwssd`, `vpdpbusd` and `vpminsw`, as Intel's manual defines them, and the loads that widen.
const IN_PLAIN_C: &str = r#"
#include <stdint.h>
#include <string.h>
static void add_pairs(void *sums, const void *a, const void *b, size_t bytes) {
  int32_t sum[16];
  int16_t x[32], y[32];
  memcpy(sum, sums, bytes), memcpy(x, a, bytes), memcpy(y, b, bytes);
  for (size_t i = 0; i < bytes / 4; i++) sum[i] += x[2 * i] * y[2 * i] + x[2 * i + 1] * y[2 * i + 1];
  memcpy(sums, sum, bytes);
}
static void add_quads(void *sums, const void *a, const void *b, size_t bytes) {
  uint32_t sum[16];
  memcpy(sum, sums, sizeof sum);
  for (size_t i = 0; i < bytes; i++) sum[i / 4] += ((const uint8_t *)a)[i] * ((const int8_t *)b)[i];
  memcpy(sums, sum, sizeof sum);
}
static void keep_lesser(int16_t *least, const int16_t *a) {
  for (int i = 0; i < 32; i++) least[i] = a[i] < least[i] ? a[i] : least[i];
}
static void widen(const char *how, void *to, const void *from) {
  if (!strcmp(how, "vpmovsxbw")) for (int i = 0; i < 32; i++) ((int16_t *)to)[i] = ((const int8_t *)from)[i];
  if (!strcmp(how, "vpmovzxwd")) for (int i = 0; i < 16; i++) ((uint32_t *)to)[i] = ((const uint16_t *)from)[i];
}
"#;

fn products(module: String) -> Generated {
    let options = Options { fold: Some(true), ..Options::new("m", Profile::Host) };
    generate(module, &Options { weights: Weights::Inline, ..options }).expect("C")
}

fn cc(folder: &Path, flags: &[&str]) {
    let mut command = Command::new("cc");
    succeed(
        command.args(["-std=c99", "-D_POSIX_C_SOURCE=200112L"]).args(flags).current_dir(folder),
    );
}

/// `source` with other bodies for some of its macros of one line.
fn redefined(source: &str, bodies: &[(&str, &str)]) -> String {
    bodies.iter().fold(source.to_owned(), |source, (head, body)| {
        let head = format!("#define {head} ");
        assert!(source.contains(&head), "the C has no `{head}`");
        let line = |line: &str| match line.starts_with(&head) {
            true => format!("{head}{body}\n"),
            false => format!("{line}\n"),
        };
        source.lines().map(line).collect()
    })
}

/// Runs `module` with these `bodies` for its macros, without and with a `FAULT` in them.
fn check_played(module: String, bodies: &[(&str, &str)]) {
    let Generated { interface, files } = products(module);
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join("m.h"), &files["m.h"]).unwrap();
    fs::write(folder.join("main.c"), interface.harness()).unwrap();
    let source = format!("{IN_PLAIN_C}{}", str::from_utf8(&files["m.c"]).unwrap());
    fs::write(folder.join("m.c"), redefined(&source, bodies)).unwrap();
    cc(folder, &["-DFAULT=0", "-fsanitize=address", "-o", ".program", "m.c", "main.c", "-lm"]);
    execute(&interface, folder, &[], 0).expect("the sums are equal");
    // Leaving out one sum of each vector shows that these kernels ran.
    cc(folder, &["-DFAULT=4", "-o", ".program", "m.c", "main.c", "-lm"]);
    let error = execute(&interface, folder, &[], 0).unwrap_err().to_string();
    assert!(error.contains("check.expect_eq"), "{error}");
}

const FAULTY_PAIRS: &str = "add_pairs(&sums, &a, &b, sizeof a - FAULT)";

/// The macros of AVX-512, with this body for its product of pairs.
fn avx512(pairs: &str) -> [(&str, &str); 6] {
    [
        ("MK_HAS_AVX512VNNI", "1"),
        ("MK_AVX512VNNI", ""),
        ("mk_add_products_avx512vnni(sums, a, b)", pairs),
        ("mk_add_quads(sums, a, b)", "add_quads(&sums, &a, &b, sizeof a - FAULT)"),
        ("mk_keep_lesser(least, a)", "keep_lesser((int16_t *)&least, (const int16_t *)&a)"),
        ("mk_widen_avx512vnni(how, to, from)", "widen(how, &to, from)"),
    ]
}

#[test]
fn the_kernels_are_exact_with_the_instruction_played_by_plain_c() {
    let narrow = [
        ("MK_HAS_AVX512VNNI", "0"),
        ("MK_HAS_AVXVNNI", "1"),
        ("mk_add_products_avxvnni(sums, a, b)", FAULTY_PAIRS),
    ];
    check_played(module(1, 12), &narrow);
    check_played(module(1, 12), &avx512(FAULTY_PAIRS));
}

#[test]
fn deep_products_are_exact_in_bytes_both_played_and_on_this_processor() {
    check_played(deep_module(), &avx512("add_pairs(&sums, &a, &b, sizeof a)"));
    let options = Options { fold: Some(true), ..Options::new("m", Profile::Host) };
    let folder = tempfile::tempdir().unwrap();
    Trial::compile(deep_module(), &options, &STRICT, folder.path()).unwrap().run(&[]).unwrap();
}

#[test]
fn both_forms_of_the_instruction_are_assembled_without_warnings() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    products(module(1, 2))
        .files
        .iter()
        .for_each(|(name, text)| fs::write(folder.join(name), text).unwrap());
    let listing = |flag: &str| {
        cc(folder, &["-O1", "-Wall", "-Wextra", "-Werror", "-pedantic", flag, "-c", "m.c"]);
        succeed(Command::new("objdump").args(["-d", "m.o"]).current_dir(folder))
    };
    let code = listing("-DMLKILN_MAX_VECTOR_BITS=512");
    assert!(code.contains("{vex} vpdpwssd %ymm") && code.contains("vpdpwssd %zmm"));
    assert!(code.contains("vpdpbusd"));
    assert!(!listing("-DMLKILN_NO_VNNI").contains("vpdp"));
}
