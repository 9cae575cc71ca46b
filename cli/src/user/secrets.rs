//! Passwords. They come from a file, the environment or the terminal, and never from an argument.

use std::{env, path::Path};

use anyhow::{Context, anyhow, ensure};
use pombal_node::text::read_text;
use tokio::task::block_in_place;

use crate::terminal::is_attended;

pub const VARIABLE: &str = "POMBAL_PASSWORD";

fn prompt(question: &str) -> anyhow::Result<String> {
    ensure!(is_attended(), "there is no terminal to ask for the password; set {VARIABLE}");
    block_in_place(|| rpassword::prompt_password(format!("{question}: "))).context("cannot read the password")
}

fn from_environment() -> anyhow::Result<Option<String>> {
    env::var_os(VARIABLE).map(|value| value.into_string().map_err(|_| anyhow!("{VARIABLE} is not UTF-8"))).transpose()
}

/// `what` is what it opens.
pub fn existing_password(what: &str) -> anyhow::Result<String> {
    from_environment()?.map_or_else(|| prompt(&format!("Password of {what}")), Ok)
}

pub fn new_password(what: &str) -> anyhow::Result<String> {
    let password = match from_environment()? {
        Some(password) => password,
        None => {
            let password = prompt(&format!("New password for {what}"))?;
            ensure!(password == prompt("The same again")?, "the two passwords differ; nothing was changed");
            password
        }
    };
    ensure!(!password.is_empty(), "the password is empty");
    Ok(password)
}

/// The file's one line. Spaces count, as they do in the app.
pub fn password_in(file: &Path) -> anyhow::Result<String> {
    let text = read_text(file).with_context(|| format!("cannot read the password file {file:?}"))?;
    let password = text.trim_matches(['\r', '\n']);
    ensure!(!password.trim().is_empty(), "the password file {file:?} is empty");
    ensure!(!password.contains(['\r', '\n']), "the password file {file:?} has several lines, and must have one");
    Ok(password.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_file_may_be_saved_in_any_editor() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |text: &str| std::fs::write(&file, text).map(|()| password_in(file.path())).unwrap();
        for text in ["caf\u{e9} 1 ", "caf\u{e9} 1 \n", "\u{feff}caf\u{e9} 1 \r\n\r\n"] {
            assert_eq!(read(text).unwrap(), "caf\u{e9} 1 ");
        }
        assert!(read(" \n").unwrap_err().to_string().contains("is empty"));
        assert!(read("one\ntwo").unwrap_err().to_string().contains("several lines"));
    }
}
