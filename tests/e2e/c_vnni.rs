//! The kernels for VNNI, on any processor with AVX2.

#![cfg(target_arch = "x86_64")]

use std::fs;
use std::path::Path;
use std::process::Command;

use mlkiln_c::{Generated, Options, Profile, Weights, execute, generate};
use mlkiln_testkit::upstream::succeed;

use crate::c_product_cases::module;

/// `vpdpwssd`, as Intel's manual defines it, and the loads that widen.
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
static void widen(const char *how, void *to, const void *from) {
  if (!strcmp(how, "vpmovsxbw")) for (int i = 0; i < 32; i++) ((int16_t *)to)[i] = ((const int8_t *)from)[i];
  if (!strcmp(how, "vpmovzxwd")) for (int i = 0; i < 16; i++) ((uint32_t *)to)[i] = ((const uint16_t *)from)[i];
}
"#;

fn products(count: usize) -> Generated {
    let options = Options { fold: Some(true), ..Options::new("m", Profile::Host) };
    generate(module(1, count), &Options { weights: Weights::Inline, ..options }).expect("C")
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

#[test]
fn the_kernels_are_exact_with_the_instruction_played_by_plain_c() {
    let Generated { interface, files } = products(12);
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join("m.h"), &files["m.h"]).unwrap();
    fs::write(folder.join("main.c"), interface.harness()).unwrap();
    let source = format!("{IN_PLAIN_C}{}", str::from_utf8(&files["m.c"]).unwrap());
    let played = "add_pairs(&sums, &a, &b, sizeof a - FAULT)";
    let narrow = [
        ("MK_HAS_AVX512VNNI", "0"),
        ("MK_HAS_AVXVNNI", "1"),
        ("mk_add_products_avxvnni(sums, a, b)", played),
    ];
    let wide = [
        ("MK_HAS_AVX512VNNI", "1"),
        ("MK_AVX512VNNI", ""),
        ("mk_add_products_avx512vnni(sums, a, b)", played),
        ("mk_widen_avx512vnni(how, to, from)", "widen(how, &to, from)"),
    ];
    for bodies in [&narrow[..], &wide] {
        fs::write(folder.join("m.c"), redefined(&source, bodies)).unwrap();
        cc(folder, &["-DFAULT=0", "-fsanitize=address", "-o", ".program", "m.c", "main.c", "-lm"]);
        execute(&interface, folder, &[], 0).expect("the sums are equal");
        // Leaving out one sum of each vector shows that these kernels ran.
        cc(folder, &["-DFAULT=4", "-o", ".program", "m.c", "main.c", "-lm"]);
        let error = execute(&interface, folder, &[], 0).unwrap_err().to_string();
        assert!(error.contains("check.expect_eq"), "{error}");
    }
}

#[test]
fn both_forms_of_the_instruction_are_assembled_without_warnings() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    products(2).files.iter().for_each(|(name, text)| fs::write(folder.join(name), text).unwrap());
    let listing = |flag: &str| {
        cc(folder, &["-O1", "-Wall", "-Wextra", "-Werror", "-pedantic", flag, "-c", "m.c"]);
        succeed(Command::new("objdump").args(["-d", "m.o"]).current_dir(folder))
    };
    let code = listing("-DMLKILN_MAX_VECTOR_BITS=512");
    assert!(code.contains("{vex} vpdpwssd %ymm") && code.contains("vpdpwssd %zmm"));
    assert!(!listing("-DMLKILN_NO_VNNI").contains("vpdpwssd"));
}
