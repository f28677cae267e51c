//! The commands with which a person can confirm an answer.

use crate::agent::View;
use crate::cluster::{Service, is_name};
use crate::net::Family;
use crate::report::effect::Effects;
use crate::services::routes::Route;
use crate::topology::Side;

/// `ovn-trace` does not know a chassis' template variables, so a template row gets no trace.
pub fn confirming(
    view: View,
    effects: &Effects,
    service: &Service,
    route: &Route,
    site: usize,
    side: Side,
) -> Vec<String> {
    let (node, names, frontend) =
        (&view.topology.sites[site].name, &view.settings.names, route.frontend);
    let Some(socket) = route.sockets_at(view.topology, site).next() else { return Vec::new() };
    let hits = effects.serving(socket, frontend.service_port.protocol, site, side);
    let row = |name: &str, uuid: crate::nbdb::Uuid| {
        if name.split(['/', ':']).all(is_name) { name.to_owned() } else { uuid.to_string() }
    };
    let mut commands: Vec<_> = hits
        .iter()
        .map(|hit| format!("ovn-nbctl get Load_Balancer {} vips", row(&hit.row.name, hit.uuid)))
        .collect();
    if hits.is_empty() || hits.iter().any(|hit| hit.row.options.get("template") == Some("true")) {
        return commands;
    }

    let allowed = frontend.allowed_sources(service).and_then(|all| Some(all.first()?.addr()));
    let example =
        if frontend.family == Family::IPv4 { "203.0.113.99" } else { "2001:db8:ffff::99" };
    let (ip, protocol, source) = (
        frontend.family.version(),
        frontend.service_port.protocol.keyword(),
        allowed.map_or(example.into(), |address| address.to_string()),
    );
    let packet = format!(
        "ip{ip}.src=={source} && ip{ip}.dst=={} && ip.ttl==64 && {protocol}.dst=={}",
        socket.ip(),
        socket.port()
    );
    let trace = match side {
        Side::Switch => format!(
            "{} 'inport==\"{}\" && {packet}'",
            names.switch.of(node),
            names.management_port.of(node)
        ),
        Side::Router => {
            let router = names.gateway_router.of(node);
            let mac =
                format!("$(ovn-nbctl --bare --columns=mac list Logical_Router_Port rtoe-{router})");
            format!("{router} 'inport==\"rtoe-{router}\" && {packet} && eth.dst=='{mac}")
        }
    };
    commands.push(format!("ovn-trace --ct new --ct new {trace} | grep -E 'backends=|reject'"));
    commands
}
