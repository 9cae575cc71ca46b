//! The result of one check.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warn,
    Fail,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: String,
    pub level: Level,
    pub detail: String,
    /// Absent if all is well.
    pub cure: Option<String>,
}

pub fn ok(check: &str, detail: impl ToString) -> Finding {
    Finding { check: check.into(), level: Level::Ok, detail: detail.to_string(), cure: None }
}

pub fn warn(check: &str, detail: impl ToString, cure: impl ToString) -> Finding {
    Finding { level: Level::Warn, cure: Some(cure.to_string()), ..ok(check, detail) }
}

pub fn fail(check: &str, detail: impl ToString, cure: impl ToString) -> Finding {
    Finding { level: Level::Fail, ..warn(check, detail, cure) }
}

/// For an error of ours, whose text is a cause, a semicolon and a cure.
pub fn failure(check: &str, error: impl std::fmt::Display) -> Finding {
    let text = format!("{error:#}");
    let (detail, cure) = text.rsplit_once("; ").unwrap_or((&text, "mend that, and run this again"));
    fail(check, detail, cure)
}
