//! Why the bucket cannot be used. None of it stops a member.

use std::io;

/// Each text is one line that names the cause and the cure, and holds no secret.
#[derive(Clone, Debug, thiserror::Error)]
pub enum BucketError {
    #[error("some messages are only in a bucket, and this member has none; put the [bucket] settings back")]
    NotSet,
    #[error("cannot use {url}: {cause}; correct the [bucket] settings, or the credentials in the environment")]
    Unusable { url: String, cause: String },
    #[error("{url} refuses the credentials ({cause}); correct them, and let them list, read, write and delete there")]
    Denied { url: String, cause: String },
    #[error("the bucket of {url} does not exist; create it, or correct the URL")]
    NoSuchBucket { url: String },
    #[error("{url} does not answer ({cause}); check bucket.endpoint, the network and the credentials")]
    Unreachable { url: String, cause: String },
    #[error("{url} lacks the object {name}; put it back, or import or erase its messages")]
    Missing { url: String, name: String },
    #[error("the object {name} in {url} is damaged; put back a sound copy, or delete it and import its messages")]
    Damaged { url: String, name: String },
    #[error("{url} belongs to another provider; give this one a prefix of its own, or correct provider.key_file")]
    OtherProvider { url: String },
    #[error("{url} holds other files, such as {name:?}; name a new or empty prefix")]
    OtherFiles { url: String, name: String },
    #[error(
        "{url} belongs to cluster {owner:016x}, so this one neither writes nor deletes there; if that one has replaced \
         this, stop this one, and otherwise give it a prefix of its own"
    )]
    OtherCluster { url: String, owner: u64 },
    #[error(
        "{url} is not where this cluster keeps its cold messages; correct bucket.url, or name that place in \
         bucket.move_from"
    )]
    Elsewhere { url: String },
    #[error("the move to the new bucket has not begun; restart the other members with the same [bucket] settings")]
    NotMovedYet,
    #[error("the cold messages do not fit the members' disks; enlarge them, or give bucket.cold_after a time again")]
    NoRoom,
    #[error(
        "{url} has a later history than this cluster, and more of it than fits the disks; enlarge them, or stop the \
         members and run `pombal restore --from-bucket`"
    )]
    TooFarAhead { url: String },
    #[error("{url} has format {format}, which this release does not know; run a newer one")]
    NewerFormat { url: String, format: u32 },
    #[error("{url} holds no finished backup; check bucket.url")]
    NoBackup { url: String },
    #[error(
        "{url} keeps the old versions of its objects, and so erased messages; turn versioning off, or use another bucket"
    )]
    Versioned { url: String },
}

impl From<BucketError> for io::Error {
    fn from(error: BucketError) -> io::Error {
        io::Error::other(error)
    }
}

impl BucketError {
    pub fn of(error: &io::Error) -> Option<&BucketError> {
        error.get_ref()?.downcast_ref()
    }

    /// `object_store` tells these apart only for some calls, and otherwise passes on the server's answer as text.
    pub(super) fn classify(url: &str, name: &str, error: &object_store::Error) -> BucketError {
        let url = url.to_owned();
        let text = error.to_string();
        let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<')).map(|(code, _)| code);
        // The rest of an answer can quote the request, and a session token with it.
        let cause = match code {
            Some(code) => code.chars().filter(char::is_ascii_alphanumeric).take(64).collect(),
            None => innermost(error).split(['<', '{']).next().unwrap_or_default().replace(char::is_control, " "),
        };
        match error {
            _ if matches!(code, Some("NoSuchBucket" | "ContainerNotFound")) => BucketError::NoSuchBucket { url },
            object_store::Error::NotFound { .. } => BucketError::Missing { url, name: name.to_owned() },
            object_store::Error::PermissionDenied { .. } | object_store::Error::Unauthenticated { .. } => {
                BucketError::Denied { url, cause }
            }
            _ if text.contains("403 Forbidden") || text.contains("401 Unauthorized") => {
                BucketError::Denied { url, cause }
            }
            // An object that has been cut short.
            _ if code == Some("InvalidRange") || text.contains("Requested range was invalid") => {
                BucketError::Damaged { url, name: name.to_owned() }
            }
            _ => BucketError::Unreachable { url, cause },
        }
    }
}

fn innermost(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().map(ToString::to_string).unwrap_or_default()
}

#[test]
fn of_a_servers_answer_only_the_code_is_kept() {
    let answer = "403 Forbidden: <Error><Code>SignatureDoesNotMatch</Code><CanonicalRequest>token:SECRET</Error>";
    let error = object_store::Error::Generic { store: "S3", source: answer.into() };
    let text = BucketError::classify("s3://b", "objects/1", &error).to_string();
    assert!(text.starts_with("s3://b refuses the credentials (SignatureDoesNotMatch)") && !text.contains("SECRET"));
}
