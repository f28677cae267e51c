//! What a node agent reads from its host for a support bundle.

use std::collections::BTreeMap;

use crate::util::command::run_line;

/// Each file's name, and its command. `-t` leaves out the sets for passing, which hold clients' addresses.
const COMMANDS: [(&str, &str); 8] = [
    ("rules", "nft list table inet ovn_nb_agent"),
    ("steering", "nft list table netdev ovn_nb_agent"),
    ("passing", "nft -t list table netdev ovn-nb-agent-passing"),
    ("traffic", "nft -t list table inet ovn-nb-agent-traffic"),
    ("ip-rules", "ip -4 rule"),
    ("ip6-rules", "ip -6 rule"),
    ("addresses", "ip -brief address"),
    ("xfrm-policies", "ip xfrm policy list dir fwd priority 177"),
];

/// The output of each command, or its error. A table that a node does not need is missing there.
pub async fn host_listings() -> BTreeMap<String, String> {
    let mut listings = BTreeMap::new();
    for (name, command) in COMMANDS {
        let output = run_line(command, "").await.unwrap_or_else(|error| format!("{error:#}\n"));
        listings.insert(name.to_owned(), format!("$ {command}\n{output}"));
    }
    listings
}
