//! A node whose conntrack table takes as long to read as a test wants, like a very large one.

use crate::lab::*;
use crate::support::*;

const WRAPPER: &str = "/usr/local/bin/conntrack";
/// This file has a line for each read that has listed the table.
const READS: &str = "/tmp/conntrack-reads";
/// Reads do not end while this file exists.
const HOLD: &str = "/tmp/conntrack-hold";

pub struct SlowConntrack {
    node: &'static str,
    _undo: Undo,
}

impl SlowConntrack {
    /// Holds up the node's runs of `conntrack` with these arguments, once they have listed the table.
    pub fn start(node: &'static str, arguments: &str) -> Self {
        let script = format!(
            r#"#!/bin/sh
            [ "$*" = "{arguments}" ] || exec /usr/sbin/conntrack "$@"
            /usr/sbin/conntrack "$@" || exit
            echo >>{READS}
            while [ -e {HOLD} ]; do sleep 0.1; done"#
        );
        sh(node, &format!("touch {HOLD} {READS}; echo '{script}' >{WRAPPER}; chmod +x {WRAPPER}"));
        Self { node, _undo: Undo(node, format!("rm -f {WRAPPER} {HOLD} {READS}")) }
    }

    pub fn wait_for_reads(&self, count: usize) {
        let reads = || sh(self.node, &format!("wc -l <{READS}")).parse::<usize>().unwrap();
        until("a read of conntrack", || reads() >= count);
    }

    pub fn release(&self) {
        sh(self.node, &format!("rm {HOLD}"));
    }
}
