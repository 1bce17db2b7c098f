//! Holds a project's estimates against its built bmodels.

use crate::Project;

/// Asserts that each of the project's `count` targets has an estimate within 2% of its bmodel's
/// size, and within 5% of what Sophgo's runtime allocates for it on the emulator.
pub fn assert_near_the_emulator(project: &Project, count: usize) {
    let estimated = project.run(&["estimate", "--json"]).ok().json();
    let measured = project.run(&["estimate", "--emulator", "--json"]).ok().json();
    let targets = measured["targets"].as_object().expect("the answer has targets");
    assert_eq!(targets.len(), count);
    for (name, figures) in targets {
        for (field, tolerance) in [("bmodel_bytes", 0.02), ("device_bytes", 0.05)] {
            let [expected, found] = [&estimated["targets"][name], figures]
                .map(|figures| figures[field].as_f64().expect("a size is a number"));
            let error = expected / found - 1.0;
            println!(
                "{name}: {field} is {found}, and its estimate is off by {:+.1}%",
                100.0 * error
            );
            assert!(error.abs() < tolerance, "{name}: {field} is {found}, not {expected}");
        }
    }
}
