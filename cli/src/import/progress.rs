//! How far an import has got: a bar on a terminal, and otherwise a line now and then.

use std::{io::Write, time::Duration};

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};
use tokio_util::task::AbortOnDropHandle;

const LINE_INTERVAL: Duration = Duration::from_secs(5);

pub struct Progress {
    bar: ProgressBar,
    _lines: AbortOnDropHandle<()>,
}

impl Progress {
    /// In bytes. The total may be a guess.
    pub fn start(done: u64, total: u64) -> Progress {
        let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left");
        let bar = ProgressBar::new(total).with_style(style.expect("the template is valid")).with_position(done);
        bar.reset_eta();
        let watched = bar.clone();
        let lines = tokio::spawn(async move {
            while watched.is_hidden() {
                tokio::time::sleep(LINE_INTERVAL).await;
                let [done, total, rate] =
                    [watched.position(), watched.length().unwrap_or(0), watched.per_sec() as u64].map(ByteSize);
                let left = humantime::format_duration(Duration::from_secs(watched.eta().as_secs()));
                let _ = writeln!(std::io::stderr(), "{done} of {total}, {rate}/s, {left} left");
            }
        });
        Progress { bar, _lines: AbortOnDropHandle::new(lines) }
    }

    pub fn advance(&self, bytes: u64) {
        self.bar.update(|state| {
            state.set_pos(state.pos() + bytes);
            state.set_len(state.len().unwrap_or(0).max(state.pos()));
        });
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
