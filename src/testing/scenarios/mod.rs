//! Runs the files of `tests/scenarios`, and compares what comes out with their snapshots.
//! `tests/scenarios/README.md` describes both.
//!
//! All decisions are made by the program's own code. Only the two servers are replaced: the API
//! server by `api_server.rs`, and NB by `northbound.rs`.

mod api_server;
mod file;
mod northbound;
mod run;

use std::ffi::OsStr;
use std::path::PathBuf;

use itertools::Itertools;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scenarios");

fn files_with(extension: &str) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(FOLDER).sort_by_file_name().into_iter();
    let paths = entries.map(|entry| entry.unwrap().into_path());
    paths.filter(|path| path.extension() == Some(OsStr::new(extension))).collect()
}

#[test]
fn every_scenario_gives_its_snapshot() {
    let scenarios = files_with("yaml");
    assert!(!scenarios.is_empty(), "{FOLDER} has no scenarios");
    let mut failed = Vec::new();
    for path in &scenarios {
        let check = || {
            let text = std::fs::read_to_string(path).unwrap();
            let output = run::transcript(serde_saphyr::from_str(&text).unwrap());
            let mut settings = insta::Settings::new();
            settings.set_snapshot_path(path.parent().unwrap());
            settings.set_prepend_module_to_snapshot(false);
            settings.set_omit_expression(true);
            let name = path.file_stem().unwrap().to_str().unwrap();
            settings.bind(|| insta::assert_snapshot!(name, output));
        };
        // One failure must not hide the others.
        if std::panic::catch_unwind(check).is_err() {
            failed.push(path.strip_prefix(FOLDER).unwrap().display());
        }
    }
    assert!(failed.is_empty(), "these scenarios failed: {}", failed.iter().join(", "));
}

#[test]
fn every_snapshot_has_its_scenario() {
    for snapshot in files_with("snap") {
        assert!(snapshot.with_extension("yaml").exists(), "delete {}", snapshot.display());
    }
}
