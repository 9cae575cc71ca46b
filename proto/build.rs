//! Compiles every schema in `schema/`, without needing `protoc`.

use std::{error::Error, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=schema");
    let mut files = fs::read_dir("schema")?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "proto"));
    files.sort();
    prost_build::Config::new().bytes(["."]).compile_fds(protox::compile(files, ["schema"])?)?;
    Ok(())
}
