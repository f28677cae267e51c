//! `ssl:` with certificates as `ovs-pki` issues them.

use std::fs;

use tempfile::TempDir;

use crate::support::*;

/// An authority that has signed a server's and a client's certificate.
fn authority() -> TempDir {
    let folder = TempDir::new().unwrap();
    for step in ["init --force", "req+sign server switch", "req+sign client switch"] {
        run(
            command(&format!(
                "ovs-pki --batch --dir pki --log {}/log {step}",
                folder.path().display()
            ))
            .current_dir(&folder),
            b"",
        )
        .ok();
    }
    fs::copy(folder.path().join("pki/switchca/cacert.pem"), folder.path().join("ca.pem")).unwrap();
    folder
}

#[test]
fn both_sides_are_checked_and_a_rotated_certificate_is_used() {
    let (trusted, other, folder) = (authority(), authority(), TempDir::new().unwrap());
    let (good, bad, remote) = (trusted.path().display(), other.path().display(), loopback());
    run(
        &mut command(&format!("ovsdb-tool create {}/db {NB_SCHEMA}", folder.path().display())),
        b"",
    )
    .ok();
    let flags = format!(
        "--remote pssl:6643:{remote} -p {good}/server-privkey.pem -c {good}/server-cert.pem -C {good}/ca.pem"
    );
    let (nb, remote) = (Nb::on(Database::serve(folder, &flags), 1), format!("ssl:{remote}:6643"));
    let flags = |client: &dyn std::fmt::Display, ca: &dyn std::fmt::Display| {
        format!("-p {client}/client-privkey.pem -c {client}/client-cert.pem -C {ca}/ca.pem")
    };
    let plan = |flags: String| {
        cli(&format!("plan -f - --nb {remote} {flags}").split_whitespace().collect::<Vec<_>>(), "")
    };
    plan(flags(&good, &good)).ok();
    plan(flags(&good, &good) + " --nb-cert-common-name elsewhere").fails(2, &["TLS failed"]);
    plan(flags(&good, &bad)).fails(2, &["TLS failed"]);
    plan(flags(&"/nowhere", &good)).fails(2, &["/nowhere/client-privkey.pem"]);
    plan(String::new()).fails(2, &["needs -p, -c and -C"]);

    let kube = Kube::start();
    let agent = Agent::start(&kube, &remote, &flags(&bad, &good).split(' ').collect::<Vec<_>>());
    agent.says("cannot use ssl:");
    fs::write(other.path().join("client-cert.pem"), "").unwrap();
    agent.says("holds no PEM certificate");
    for file in ["client-privkey.pem", "client-cert.pem"] {
        fs::copy(trusted.path().join(file), other.path().join(file)).unwrap();
    }
    agent.ready();
    assert!(nb.rows().named("ovn-nb-agent_switches").is_some());
}
