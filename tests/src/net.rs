//! The test's network: nothing but loopback, and ports that nobody else takes.

/// Panics unless loopback is the only interface, as it is under `scripts/isolated`.
pub fn require_loopback_only() {
    // Unlike /sys/class/net, this file follows the caller's network namespace.
    let table = std::fs::read_to_string("/proc/thread-self/net/dev").expect("the tests need Linux and /proc");
    let others: Vec<_> = table
        .lines()
        .filter_map(|line| Some(line.split_once(':')?.0.trim()))
        .filter(|name| *name != "lo")
        .collect();
    assert!(
        others.is_empty(),
        "stock Streamr peers may run only where loopback is the sole interface, but there is also {others:?}. \
         Use `make test`, or put `scripts/isolated` before the command"
    );
}
