//! Generates the gRPC client and server. The messages they carry come from `pombal-proto`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../proto/schema");
    let schema = protox::compile(["peer.proto"], ["../proto/schema"])?;
    tonic_prost_build::configure().extern_path(".pombal", "::pombal_proto::archive").compile_fds(schema)?;
    Ok(())
}
