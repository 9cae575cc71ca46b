//! Pombal's promises, checked on the real binary with the real contracts and the unmodified SDK.
//!
//! One test binary, because each takes long to link.

mod addresses;
mod admission;
mod assignment;
mod backfill;
mod backup;
mod browser;
mod bucket;
mod bucket_restore;
mod channels;
mod client;
mod clocks;
mod common;
mod crashes;
mod crowds;
mod damage;
mod doctor;
mod erasure;
mod files;
mod gates;
mod import;
mod inboxes;
mod listeners;
mod long_outage;
mod membership;
mod metered_rpc;
mod missing_logs;
mod nonces;
mod observability;
mod old_folders;
mod openapi;
mod outage;
mod quorum;
mod quotas;
mod reading;
mod readings;
mod retention;
mod rights;
mod scrubbing;
mod settings;
mod takedown;
