//! A member's disk and clock. `machine.c` is the other half, inside the process.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use rand::Rng;

use crate::{Member, files_under};

pub struct Machine {
    control: File,
    data_dir: PathBuf,
    variables: [(String, String); 2],
}

/// Compiles the library into `folder`, unless it is there.
fn library(folder: &Path) -> PathBuf {
    let library = folder.join("machine.so");
    if !library.exists() {
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-O2", "-Wall", "-Wextra", "-Werror", "-o"]).arg(&library);
        compiler.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/src/faults/machine.c")).arg("-ldl");
        assert!(compiler.status().expect("cannot run cc").success(), "machine.c does not compile");
    }
    library
}

impl Machine {
    /// Takes effect at the member's next start.
    pub fn install(member: &mut Member, folder: &Path) -> Machine {
        let path = member.data_dir().with_file_name("control");
        fs::write(&path, [0; 24]).expect("cannot write the control file");
        let variables = [("LD_PRELOAD", &library(folder)), ("FAULTS_CONTROL", &path)];
        let variables = variables.map(|(name, path)| (name.to_owned(), path.to_string_lossy().into_owned()));
        variables.iter().for_each(|(name, value)| member.set(name, value));
        Machine {
            control: File::options().write(true).open(path).expect("just written"),
            data_dir: member.data_dir(),
            variables,
        }
    }

    /// They put another process on this machine.
    pub fn variables(&self) -> [(String, String); 2] {
        self.variables.clone()
    }

    fn set(&self, field: u64, value: i64) {
        self.control.write_all_at(&value.to_ne_bytes(), 8 * field).expect("cannot write the control file");
    }

    pub fn delay_syncs(&self, delay: Duration) {
        self.set(0, delay.as_millis() as i64);
    }

    pub fn fill_disk(&self, is_full: bool) {
        self.set(1, is_full.into());
    }

    pub fn skew_clock(&self, seconds: i64) {
        self.set(2, seconds);
    }

    /// For a member that has been killed. Each file loses what was not synced, or now and then only part of that.
    pub fn lose_unsynced_writes(&self, rng: &mut impl Rng) {
        for path in files_under(&self.data_dir) {
            let mut noted = [0; 8];
            let synced =
                rustix::fs::getxattr(&path, "user.synced", &mut noted).map_or(0, |_| u64::from_ne_bytes(noted));
            let file = File::options().write(true).open(&path).expect("cannot open a data file");
            let written = file.metadata().expect("it is open").len();
            if written > synced {
                let kept = if rng.random_bool(0.25) { rng.random_range(synced..written) } else { synced };
                file.set_len(kept).expect("cannot cut a data file");
            }
        }
    }
}

/// Flips one bit of a file, at `share` of its length.
pub fn flip_bit(path: &Path, share: f64) {
    let file = File::options().read(true).write(true).open(path).expect("cannot open the file");
    let offset = (file.metadata().expect("it is open").len() as f64 * share) as u64;
    let mut byte = [0];
    file.read_exact_at(&mut byte, offset).expect("the file is empty");
    file.write_all_at(&[byte[0] ^ (1 << (offset % 8))], offset).expect("cannot write to the file");
}
