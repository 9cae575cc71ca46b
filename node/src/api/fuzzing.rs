//! What the `query` fuzz target runs.

use super::{
    envelope,
    request::{self, Route},
};

/// Parses a request, written as its path and query, a space, and its body.
pub fn request(input: &[u8]) {
    let (head, body) = input.split_at(input.iter().position(|&byte| byte == b' ').unwrap_or(input.len()));
    let head = String::from_utf8_lossy(head);
    let (path, query) = head.split_once('?').unwrap_or((&head, ""));
    if let Ok(Route::History { kind, .. }) = request::route(path) {
        let _ = request::history(&kind, query);
    }
    if let Ok(list) = envelope::from_body(body) {
        assert_eq!(list.numbers.len(), list.objects.len());
    }
}
