//! The support bundle: one archive with all that explains a cluster's traffic, and no secret.
//!
//! `collect.rs` fills it, and `redact.rs` says what is left out. `archive.rs` has its layout, and reads it back for
//! `explain` and `check`.

mod archive;
mod collect;
mod redact;

pub use self::archive::Bundle;
