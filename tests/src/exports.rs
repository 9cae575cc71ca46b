//! Histories that are put in by an import, which is far quicker than publishing them.

use std::{fs::File, io::BufWriter};

use bytes::Bytes;
use pombal_proto::{
    archive::ExportedRow,
    export::{Record, Writer},
};

use crate::Member;

pub async fn import(member: &Member, messages: impl IntoIterator<Item = Bytes>) {
    let path = member.settings_file().with_file_name("history.export");
    let write = || {
        let (mut writer, stored_at) = (Writer::new(BufWriter::new(File::create(&path)?))?, crate::publisher::now());
        for message in messages {
            writer.write(Record::Row(ExportedRow {
                message,
                stored_at: Some(stored_at.cast_signed()),
                unverified: false,
            }))?;
        }
        writer.finish()
    };
    write().expect("cannot write an export");
    let output =
        tokio::process::Command::from(member.pombal("import")).arg(&path).output().await.expect("cannot run pombal");
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !said.contains("skipped"), "{said}");
    std::fs::remove_file(path).expect("cannot remove the export");
}
