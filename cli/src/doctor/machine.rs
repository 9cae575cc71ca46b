//! This machine's key file and disk.

use std::os::unix::fs::PermissionsExt;

use bytesize::ByteSize;
use pombal_node::{config::Config, policy::quota};

use super::finding::{Finding, fail, failure, ok, warn};

pub fn key(config: &Config) -> Finding {
    let file = &config.key_file;
    match config.read_key() {
        Err(error) => failure("key", error),
        Ok(_) if file.metadata().is_ok_and(|it| it.permissions().mode() & 0o004 != 0) => {
            warn("key", format!("every user can read {file:?}"), "run `chmod 600` on it")
        }
        Ok(key) => ok("key", format!("provider {}", key.address())),
    }
}

pub fn disk(config: &Config) -> Finding {
    let space = match pombal_cluster::space(&config.data_dir) {
        Ok(space) => space,
        Err(cause) => return fail("disk", format!("cannot look at {:?}: {cause}", config.data_dir), "check data_dir"),
    };
    let reserve = quota::reserve(config.disk_reserve, space.size);
    let detail =
        format!("{} free of {}, and disk.reserve is {}", ByteSize(space.free), ByteSize(space.size), ByteSize(reserve));
    let cure = "enlarge the disk, or see what fills it with `pombal streams`";
    match space.free {
        free if free < reserve => fail("disk", format!("low, so messages are refused: {detail}"), cure),
        free if free / 2 < reserve => warn("disk", format!("low: {detail}"), cure),
        _ => ok("disk", detail),
    }
}
