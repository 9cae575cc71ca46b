//! What `pombal read` lets a stranger's provider write.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
};

use crate::shell;

/// The URL of a provider that has no `/capabilities`, and gives every read this answer.
fn provider_that_answers(answer: String) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut connection in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&connection).lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let (status, body) = if head[0].contains("/capabilities") { (404, "") } else { (200, answer.as_str()) };
            let head = format!("HTTP/1.1 {status} -\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", body.len());
            connection.write_all((head + body).as_bytes()).unwrap();
        }
    });
    url
}

fn command(url: &str, format: &str) -> String {
    let (binary, owner) = (env!("CARGO_BIN_EXE_pombal"), "11".repeat(20));
    format!("'{binary}' read 0x{owner}/room --url {url} --allow-loopback --format {format}")
}

/// What the terminal shows, and then the exit code.
fn on_a_terminal(command: &str) -> String {
    String::from_utf8(shell(&format!("script -qec \"{command}\" /dev/null </dev/null; echo $?"))).unwrap()
}

#[test]
fn a_pipe_gets_the_answer_as_it_is_and_a_terminal_gets_no_control_characters() {
    let answer = "[\"a\u{1b}[2Jb\u{9b}c\u{202e}d\"]";
    let url = provider_that_answers(answer.into());
    assert_eq!(shell(&command(&url, "object")), format!("{answer}\n").as_bytes());
    assert_eq!(on_a_terminal(&command(&url, "object")), "[\"a [2Jb c d\"]\r\n0\n");
    assert!(on_a_terminal(&command(&url, "raw")).ends_with("--format raw is binary; send it to a file\r\n1\n"));
}

#[test]
fn an_answer_that_is_too_large_for_a_terminal_still_goes_to_a_pipe() {
    let bytes = (16 << 20) + 1;
    let read = command(&provider_that_answers("x".repeat(bytes)), "object");
    assert!(on_a_terminal(&read).ends_with("the answer is over 16 MiB; send it to a file, or ask for less\r\n1\n"));
    assert_eq!(shell(&read).len(), bytes + 1);
}
