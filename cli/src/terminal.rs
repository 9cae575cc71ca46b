//! Talking to whoever runs a command.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
};

use anyhow::{Context, ensure};
use comfy_table::{CellAlignment, Table, presets};

/// Control characters, and those that break a line or reverse the text around them.
fn is_unsafe(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Unsafe characters are blanked, since messages, stream ids and URLs come from strangers.
pub fn say(line: impl Display) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{}", line.to_string().replace(is_unsafe, " "))?)
}

/// On one line. Unsafe characters are escaped, so a program still gets the exact text.
pub fn say_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    say(json_line(value)?)
}

fn json_line(value: &impl serde::Serialize) -> serde_json::Result<String> {
    let escape = |it: char| if is_unsafe(it) { format!("\\u{:04x}", u32::from(it)) } else { it.to_string() };
    Ok(serde_json::to_string(value)?.chars().map(escape).collect())
}

/// Our reader, such as `head`, has seen enough.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// For a command that has work left, or a failure to show in its exit code. A closed pipe does not end it.
pub fn tell(line: impl Display) -> anyhow::Result<()> {
    say(line).or_else(|error| if is_closed_pipe(&error) { Ok(()) } else { Err(error) })
}

/// Like [`tell`], and escaped as by [`say_json`].
pub fn tell_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    tell(json_line(value)?)
}

/// Prints rows under a header. The columns in `numbers` are aligned on the right.
pub fn say_table<const N: usize>(
    header: [&str; N],
    numbers: &[usize],
    rows: impl IntoIterator<Item = [String; N]>,
) -> anyhow::Result<()> {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| cell.replace(is_unsafe, " "))));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if numbers.contains(&index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.lines().try_for_each(|line| say(line.trim_end()))
}

/// On standard error, and never a reason to stop.
pub fn remark(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", line.to_string().replace(is_unsafe, " "));
}

pub fn is_attended() -> bool {
    io::stdin().is_terminal()
}

/// The trimmed answer.
pub fn ask(question: &str) -> anyhow::Result<String> {
    write!(io::stderr(), "{question} ")?;
    let answer = tokio::task::block_in_place(|| io::stdin().lines().next());
    Ok(answer.context("nothing was changed")??.trim().to_owned())
}

/// Goes on only with `--yes`, or if someone types `word`.
pub fn confirm(word: &str, has_said_yes: bool) -> anyhow::Result<()> {
    if !has_said_yes {
        ensure!(is_attended(), "nothing was changed; pass --yes to go ahead");
        ensure!(ask(&format!("Type {word:?} to go ahead:"))?.eq_ignore_ascii_case(word), "nothing was changed");
    }
    Ok(())
}
