//! How much memory this process may count on.

use std::path::Path;

/// Where one version of cgroups tells of memory.
struct Hierarchy {
    /// Where the hierarchy is mounted, from the root.
    mount: &'static str,
    /// The hierarchy's name in /proc/self/cgroup.
    controller: &'static str,
    /// The file that holds a group's limit in bytes.
    limit: &'static str,
    /// The line of memory.stat for what is in use and cannot be reclaimed.
    in_use: &'static str,
}

/// Version 2, then version 1.
const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy { mount: "sys/fs/cgroup", controller: "", limit: "memory.max", in_use: "anon " },
    Hierarchy {
        mount: "sys/fs/cgroup/memory",
        controller: "memory",
        limit: "memory.limit_in_bytes",
        in_use: "total_rss ",
    },
];

/// The bytes available now: the least of the machine's and of each enclosing cgroup's.
pub fn available_memory() -> u64 {
    available_below(Path::new("/"))
}

fn available_below(root: &Path) -> u64 {
    let machine =
        number(&root.join("proc/meminfo"), "MemAvailable:").map(|kibibytes| kibibytes * 1024);
    let memberships = std::fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut least = machine.unwrap_or(u64::MAX);
    for line in memberships.lines() {
        let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        for hierarchy in
            HIERARCHIES.iter().filter(|h| controllers.split(',').any(|name| name == h.controller))
        {
            for group in Path::new(group.trim_start_matches('/')).ancestors() {
                let folder = root.join(hierarchy.mount).join(group);
                if let Some(limit) = number(&folder.join(hierarchy.limit), "") {
                    let in_use = number(&folder.join("memory.stat"), hierarchy.in_use);
                    least = least.min(limit.saturating_sub(in_use.unwrap_or_default()));
                }
            }
        }
    }
    least
}

/// The number after `label` at the start of a line.
fn number(file: &Path, label: &str) -> Option<u64> {
    let text = std::fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(files: &[(&str, &str)]) -> u64 {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in
            [("proc/meminfo", "MemTotal: 9 kB\nMemAvailable:   8 kB\n")].iter().chain(files)
        {
            mlkiln_cache::write_atomically(&root.path().join(path), text.as_bytes()).unwrap();
        }
        available_below(root.path())
    }

    #[test]
    fn the_tightest_enclosing_cgroup_limits_memory() {
        assert_eq!(available_with(&[]), 8192);
        let second = [
            ("proc/self/cgroup", "0::/ci/job\n"),
            ("sys/fs/cgroup/ci/job/memory.max", "max\n"),
            ("sys/fs/cgroup/ci/memory.max", "5000\n"),
            ("sys/fs/cgroup/ci/memory.stat", "anon 1000\nfile 3000\n"),
        ];
        assert_eq!(available_with(&second), 4000);
        let first = [
            ("proc/self/cgroup", "4:cpu,memory:/docker/a\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n"),
        ];
        assert_eq!(available_with(&first), 3000);
    }
}
