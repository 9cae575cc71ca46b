//! The examples at the end of `--help`.

use clap::Command;

const FIRST_STEPS: &[&str] =
    &["dev", "init --url https://store.example.org --acme-email ops@example.org", "register", "serve", "doctor"];

/// Each is shown in the help of the command that it starts with.
const EXAMPLES: &[&str] = &[
    "dev --dir /tmp/pombal",
    "dev --bucket",
    "init",
    "init --url https://store.example.org --acme-email ops@example.org",
    "init --url https://store.example.org --behind-proxy --key-from old-node.json",
    "init --url https://a.example.org --tls-cert cert.pem --tls-key key.pem --advertise a:7400 --peers a:7400,b:7400,c:7400",
    "init --url https://store.example.org --behind-proxy --bucket s3://example/pombal",
    "register --dry-run",
    "register https://a.example.org https://b.example.org https://c.example.org",
    "serve --config /etc/pombal/pombal.toml",
    "doctor --json",
    "status --json",
    "streams --sort rows",
    "member list",
    "member remove c.internal:7400",
    "compact",
    "verify --json",
    "backup /mnt/backups --keep 14",
    "backup /mnt/backups --check",
    "backup s3://example/backups",
    "restore --from-bucket",
    "restore /mnt/backups",
    "restore /mnt/backups --erasures /var/lib/pombal.old --erasures erasures.export",
    "export history.export",
    "export --tombstones-only erasures.export",
    "import --from https://old.example.org --dry-run",
    "import --from https://other.example.org --stream example.eth/chat-1 --key-file my.key",
    "import history.export --stream example.eth/chat-1",
    "erase example.eth/chat-1 --partition 0 --at 1789000000000",
    "erase example.eth/chat-1 --publisher 0x1111111111111111111111111111111111111111",
    "erase example.eth/chat-1 --channel --reason notice-114",
    "erase example.eth/chat-1 --from 2026-09-10T00:00:00Z --to 2026-09-11T00:00:00Z",
    "erase --everywhere --publisher 0x1111111111111111111111111111111111111111",
    "show example.eth/chat-1 --at 1789000000000 --reason notice-114",
    "audit --since 2026-09-10T00:00:00Z",
    "quota example.eth/chat-1 100GiB",
    "quota example.eth default",
    "owners add example.eth",
    "owners only-listed",
    "block --publisher 0x1111111111111111111111111111111111111111",
    "block example.eth",
    "unblock example.eth/chat-1",
    "recheck --apply",
    "drop-deleted",
    "account new",
    "account restore pombo-backup.json --home bot",
    "channel create --network polygon --name Loft --password-file loft.password",
    "channel send --network polygon 0x1111111111111111111111111111111111111111/1a2b3c4d5e6f7a8b-1 Hello",
    "channel history --network polygon 0x1111111111111111111111111111111111111111/1a2b3c4d5e6f7a8b-1 --json",
    "channel renew --network polygon --watch",
    "inbox create --network polygon",
    "dm send --network polygon 0x1111111111111111111111111111111111111111 Hello",
    "dm follow --network polygon",
    "sync --network polygon --mode manual_only",
    "read example.eth/chat-1 --network polygon --last 50",
    "purge example.eth/chat-1 1789000000000 --network polygon --key-file my.key",
    "inspect answer.raw",
    "completions bash",
];

fn section<'a>(lines: impl Iterator<Item = &'a &'a str>) -> String {
    lines.fold("Examples:".to_owned(), |text, line| format!("{text}\n  pombal {line}"))
}

pub fn add(command: Command) -> Command {
    command.after_help(section(FIRST_STEPS.iter())).mut_subcommands(|subcommand| {
        let text = section(EXAMPLES.iter().filter(|line| line.split(' ').next() == Some(subcommand.get_name())));
        subcommand.after_help(text)
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_has_an_example_and_every_example_parses() {
        let command = add(crate::commands::Cli::command());
        command.clone().debug_assert();
        for subcommand in command.get_subcommands() {
            assert!(subcommand.get_after_help().unwrap().to_string().contains("pombal"), "{subcommand}");
        }
        for line in FIRST_STEPS.iter().chain(EXAMPLES) {
            command.clone().try_get_matches_from(format!("pombal {line}").split(' ')).unwrap();
        }
    }
}
