//! A node on which a program takes as long as a test wants, as it does with a very large table.

use crate::lab::*;
use crate::support::*;

pub struct SlowCommand {
    node: &'static str,
    program: &'static str,
    _undo: Undo,
}

impl SlowCommand {
    /// Holds up the node's runs of `conntrack` with these arguments, once they have listed the table.
    pub fn conntrack(node: &'static str, arguments: &str) -> Self {
        let before = format!(
            r#"[ "$*" = "{arguments}" ] || exec /usr/sbin/conntrack "$@"
            /usr/sbin/conntrack "$@" || exit"#
        );
        Self::start(node, "conntrack", &before, "")
    }

    /// Holds up the changes to where the node passes packets, before they are made.
    pub fn passing_rules(node: &'static str) -> Self {
        let before = r#"[ "$*" = "-f -" ] || exec /usr/sbin/nft "$@"
            script=$(cat)
            apply() { printf "%s\n" "$script" | /usr/sbin/nft -f -; }
            case $script in *ovn-nb-agent-passing*targets4*) ;; *) apply; exit ;; esac"#;
        Self::start(node, "nft", before, "apply")
    }

    /// Puts a script in the program's place. It counts a run that gets past `before`, and waits until it is released.
    fn start(node: &'static str, program: &'static str, before: &str, after: &str) -> Self {
        let wrapper = format!("/usr/local/bin/{program}");
        let runs = format!("/tmp/{program}-runs");
        let hold = format!("/tmp/{program}-hold");
        let script = format!(
            "#!/bin/sh
            {before}
            echo >>{runs}
            while [ -e {hold} ]; do sleep 0.1; done
            {after}"
        );
        sh(
            node,
            &format!(
                "touch {hold} {runs}; cat >{wrapper} <<'END'\n{script}\nEND\nchmod +x {wrapper}"
            ),
        );
        Self { node, program, _undo: Undo(node, format!("rm -f {wrapper} {hold} {runs}")) }
    }

    pub fn wait_for_runs(&self, count: usize) {
        let Self { node, program, .. } = self;
        let runs = || sh(node, &format!("wc -l </tmp/{program}-runs")).parse::<usize>().unwrap();
        until(&format!("a run of {program}"), || runs() >= count);
    }

    pub fn release(&self) {
        sh(self.node, &format!("rm /tmp/{}-hold", self.program));
    }
}
