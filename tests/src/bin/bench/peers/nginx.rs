//! nginx, serving files over TLS with a certificate like a member's, and over plain HTTP.

use std::fs;

use pombal_tests::{Folder, Testbed, eventually, free_port, process::Process};
use rustix::process::Signal;

pub struct Nginx {
    pub url: String,
    pub plain_url: String,
    master: Process,
    _folder: Folder,
}

impl Nginx {
    /// Each file is served under its name.
    pub async fn start(testbed: &Testbed, files: &[(&str, &[u8])]) -> Nginx {
        let (folder, port, plain_port) = (Folder::create(), free_port(), free_port());
        let path = folder.path();
        testbed.ca.issue(path).expect("cannot issue a certificate");
        files.iter().for_each(|(name, bytes)| fs::write(path.join(name), bytes).expect("cannot write a file"));
        let temporaries =
            ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path .;")).concat();
        let settings = format!(
            "daemon off; user root; pid nginx.pid; error_log stderr; worker_processes auto; events {{}}
             http {{ access_log off; keepalive_requests 1000000000; {temporaries}
               server {{ listen 127.0.0.1:{port} ssl; listen 127.0.0.1:{plain_port}; ssl_protocols TLSv1.3; ssl_certificate cert.pem; ssl_certificate_key key.pem; root .; }} }}"
        );
        fs::write(path.join("nginx.conf"), settings).expect("cannot write the settings");
        let master = super::spawn(path, &format!("nginx -e stderr -p {} -c nginx.conf", path.display()));
        let url = format!("https://127.0.0.1:{port}");
        eventually("nginx listens", async || testbed.http.connect(&url).await).await;
        Nginx { url, plain_url: format!("http://127.0.0.1:{plain_port}"), master, _folder: folder }
    }
}

impl Drop for Nginx {
    /// Its workers would outlive a killed master.
    fn drop(&mut self) {
        self.master.signal(Signal::TERM);
        while !self.master.has_ended() {
            std::thread::yield_now();
        }
    }
}
