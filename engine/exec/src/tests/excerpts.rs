//! The files in `logs/` are what the real tools printed, without the folders that they ran in.

use crate::log_excerpt;

const CAUSES: [(&str, &str); 8] = [
    (include_str!("logs/mlir_error.txt"), "error: unregistered operation 'top.Nope'"),
    (include_str!("logs/assertion.txt"), "Assertion `chip.has_value()' failed"),
    (include_str!("logs/unreachable.txt"), "failed to find tensor w to read"),
    (include_str!("logs/terminate.txt"), "what():  vector::_M_range_check"),
    (include_str!("logs/gcc.txt"), "error: ‘missing’ undeclared"),
    (include_str!("logs/rust_panic.txt"), "index out of bounds"),
    (include_str!("logs/python_chain.txt"), "KeyError: 'hidden_size'"),
    (include_str!("logs/python_child.txt"), "No module named 'no_such_module'"),
];

#[test]
fn the_cause_is_shown_whatever_comes_before_and_after() {
    let noise = "working\n".repeat(50);
    for (log, cause) in CAUSES {
        for log in [log.to_owned(), format!("{noise}{log}{noise}"), log.replace('\n', "\r\n")] {
            let excerpt = log_excerpt(&log, 8);
            assert!(excerpt.contains(cause) && !excerpt.contains("#1 0x"), "{cause}:\n{excerpt}");
        }
    }
}

#[test]
fn an_excerpt_is_never_longer_than_asked() {
    for (log, _) in CAUSES {
        (0..12).for_each(|lines| assert!(log_excerpt(log, lines).lines().count() <= lines));
    }
}

#[test]
fn a_log_without_a_known_cause_gives_its_end() {
    assert_eq!(log_excerpt("1\n2\n\n10%\r100%\n4\n", 3), "2\n100%\n4");
    assert_eq!(log_excerpt("", 3), "");
}

#[test]
fn the_last_line_is_kept_after_an_error_that_was_survived() {
    let log = format!("probe.c:1:1: error: no\n{}out of paper\n", "working\n".repeat(50));
    assert!(log_excerpt(&log, 8).ends_with("...\nout of paper"));
}
