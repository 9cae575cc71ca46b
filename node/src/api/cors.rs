//! CORS for any origin, on every answer. Without it a browser reports even a 401 as a network error.

use axum::response::{IntoResponse, Response};
use http::{HeaderMap, HeaderValue, StatusCode, header};

pub fn preflight(request: &HeaderMap) -> Response {
    let fixed = [
        (header::ACCESS_CONTROL_ALLOW_METHODS, "GET,HEAD,PUT,PATCH,POST,DELETE"),
        (header::ACCESS_CONTROL_MAX_AGE, "600"),
        (header::VARY, "Origin, Access-Control-Request-Headers"),
    ];
    let asked = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS);
    let allowed = asked.map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone())]);
    (StatusCode::NO_CONTENT, fixed, allowed, ()).into_response()
}

pub fn allow(origin: Option<HeaderValue>, response: &mut HeaderMap) {
    response.extend(origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
    response.insert(header::ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
    response.entry(header::VARY).or_insert(HeaderValue::from_static("Origin"));
}
