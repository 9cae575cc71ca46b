//! The default of `memory.limit`: what this process may safely use of its cgroup, or of the machine.

use std::path::Path;

use pombal_proto::memory::Memory;

/// `root` is `/`, except in tests.
pub fn default_limit(root: &Path) -> Memory {
    // The rest is for the page cache, which counts against a cgroup too.
    let share = available_bytes(root).map_or(u64::MAX, |bytes| bytes / 4 * 3);
    Memory::new(share.min(Memory::DEFAULT.bytes() as u64)).unwrap_or(Memory::MIN)
}

fn available_bytes(root: &Path) -> Option<u64> {
    let read = |path: &Path| std::fs::read_to_string(root.join(path)).unwrap_or_default();
    let mut limits = Vec::new();
    for line in read(Path::new("proc/self/cgroup")).lines() {
        let (mount, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        // Any ancestor's limit binds us. In a container the group's own path may be absent, and the root is the group.
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            limits.extend(read(&Path::new(mount).join(group).join(file)).trim().parse::<u64>());
        }
    }
    let machine = read(Path::new("proc/meminfo"));
    let kibibytes = machine.lines().find_map(|line| line.strip_prefix("MemTotal:")?.strip_suffix("kB"));
    limits.extend(kibibytes.and_then(|text| text.trim().parse::<u64>().ok()).map(|kibibytes| kibibytes * 1024));
    limits.into_iter().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_is_three_quarters_of_the_tightest_limit_within_bounds() {
        const MACHINE: (&str, &str) = ("proc/meminfo", "MemTotal:       16777216 kB\n");
        const V2: (&str, &str) = ("proc/self/cgroup", "0::/pods/one\n");
        const V1: (&str, &str) = ("proc/self/cgroup", "5:cpu:/docker/one\n4:memory:/docker/one\n");
        let cases: [(&[(&str, &str)], usize); 7] = [
            (&[], 1024),
            (&[MACHINE, V2, ("sys/fs/cgroup/pods/one/memory.max", "max\n")], 1024),
            (&[MACHINE, V2, ("sys/fs/cgroup/pods/one/memory.max", "536870912\n")], 384),
            (
                &[V2, ("sys/fs/cgroup/pods/one/memory.max", "max\n"), ("sys/fs/cgroup/pods/memory.max", "536870912\n")],
                384,
            ),
            (&[MACHINE, V1, ("sys/fs/cgroup/memory/memory.limit_in_bytes", "1073741824\n")], 768),
            (&[MACHINE, V2, ("sys/fs/cgroup/memory.max", "1000\n")], 256),
            (&[("proc/meminfo", "MemTotal:  1048576 kB\n")], 768),
        ];
        for (files, mebibytes) in cases {
            let root = tempfile::tempdir().unwrap();
            for (path, text) in files {
                let path = root.path().join(path);
                std::fs::create_dir_all(path.parent().unwrap()).unwrap();
                std::fs::write(path, text).unwrap();
            }
            assert_eq!(default_limit(root.path()).bytes(), mebibytes << 20, "{files:?}");
        }
    }
}
