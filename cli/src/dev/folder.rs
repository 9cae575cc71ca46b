//! The files of `pombal dev`: made at its first start, and used as they are from then on.

use std::{
    fs::{self, OpenOptions},
    io::Write,
    net::{Ipv4Addr, TcpListener},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use pombal_client::dev::CA_FILE;
use pombal_cluster::BucketUrl;
use pombal_overlay::NodeId;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};

use super::samples::{MEMBER, OWNER, sample_key};

/// A link to the running binary, which `make run` leaves somewhere in the target folder.
pub const PROGRAM: &str = "pombal";
const MEMBERS: [u16; 3] = [1, 2, 3];
/// Written first, to claim the folder.
const MARKER: &str = ".pombal-dev";

/// Ports are taken in a block: the entry point at its start, then the API, cluster and admin ports at 1, 11 and 21.
const FIRST_BLOCK: u16 = 8440;
const BLOCK_SIZE: u16 = 30;
const BLOCKS: u16 = 50;

/// Returns the members' settings files.
pub fn prepare(dir: &Path) -> anyhow::Result<[PathBuf; 3]> {
    let files = MEMBERS.map(|member| dir.join(format!("member-{member}.toml")));
    if files.iter().all(|file| file.exists()) && dir.join(MARKER).exists() {
        return Ok(files);
    }
    let context = || format!("cannot set up {dir:?}; name another folder with --dir");
    fs::create_dir_all(dir).with_context(context)?;
    if !dir.join(MARKER).exists() && fs::read_dir(dir).with_context(context)?.next().is_some() {
        bail!("{dir:?} holds files that are not from `pombal dev`; name an empty or new folder with --dir");
    }
    populate(dir, &files).with_context(context)?;
    Ok(files)
}

/// It stays in the settings, since the members may come to hold messages nowhere else.
pub fn add_bucket(dir: &Path, files: &[PathBuf; 3]) -> anyhow::Result<()> {
    let url = BucketUrl::of_folder(&dir.join("bucket")).context("its path cannot be a URL")?;
    for file in files {
        let settings = fs::read_to_string(file)?;
        if !settings.parse::<toml::Table>()?.contains_key("bucket") {
            fs::write(file, format!("{settings}\n[bucket]\nurl = \"{url}\"\ncold_after = \"1m\"\n"))?;
        }
    }
    Ok(())
}

pub fn link_program(dir: &Path) -> std::io::Result<()> {
    let (program, link) = (std::env::current_exe()?, dir.join(PROGRAM));
    if link.is_symlink() {
        fs::remove_file(&link)?;
    }
    std::os::unix::fs::symlink(program, link)
}

pub fn key_file(dir: &Path, name: &str) -> PathBuf {
    dir.join(format!("{name}.key"))
}

fn populate(dir: &Path, files: &[PathBuf; 3]) -> anyhow::Result<()> {
    fs::write(dir.join(MARKER), "")?;
    // Data may already belong to this key, if only a settings file has gone missing.
    if !dir.join("provider.key").exists() {
        write_secret(&dir.join("provider.key"), &hex::encode(rand::random::<[u8; 32]>()))?;
    }
    for name in [OWNER, MEMBER] {
        write_secret(&key_file(dir, name), &hex::encode(sample_key(name).secret_bytes()))?;
    }
    write_certificates(dir)?;
    let is_free = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
    let mut blocks = (0..BLOCKS).map(|block| FIRST_BLOCK + block * BLOCK_SIZE);
    let base = blocks.find(|&base| (base..base + BLOCK_SIZE).all(is_free)).context("no block of ports is free")?;
    let entry_point = NodeId::random();
    for (member, file) in MEMBERS.into_iter().zip(files) {
        fs::write(file, settings(member, base, entry_point))?;
    }
    Ok(())
}

fn settings(member: u16, base: u16, entry_point: NodeId) -> String {
    let api = base + member;
    let cluster = base + 10 + member;
    let admin = base + 20 + member;
    let peers = MEMBERS.map(|member| format!("127.0.0.1:{}", base + 10 + member));
    format!(
        r#"data_dir = "member-{member}"

[provider]
key_file = "provider.key"

[api]
listen = "127.0.0.1:{api}"
public_url = "https://127.0.0.1:{api}"
tls_cert = "cert.pem"
tls_key = "key.pem"

[cluster]
listen = "127.0.0.1:{cluster}"
advertise = "127.0.0.1:{cluster}"
peers = {peers:?}

[admin]
listen = "127.0.0.1:{admin}"

[chain]
network = "dev"

[overlay]
entry_points = [{{ node_id = "{entry_point}", url = "ws://127.0.0.1:{base}" }}]
ca_file = "{CA_FILE}"
"#
    )
}

/// The authority's key is thrown away, so trusting it lets in this one certificate and no other.
fn write_certificates(dir: &Path) -> anyhow::Result<()> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Pombal development authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?)?;

    let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
    let mut params = CertificateParams::new(["localhost", "127.0.0.1"].map(String::from))?;
    params.distinguished_name.push(DnType::CommonName, "localhost");
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.use_authority_key_identifier_extension = true;
    fs::write(dir.join("cert.pem"), params.signed_by(&key, &authority)?.pem())?;
    fs::write(dir.join(CA_FILE), authority.pem())?;
    write_secret(&dir.join("key.pem"), &key.serialize_pem())
}

fn write_secret(path: &Path, text: &str) -> anyhow::Result<()> {
    let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    Ok(writeln!(file, "{}", text.trim_end())?)
}
