//! Which nodes announce each address, by layer 2 and by BGP, while advertisements, endpoints and pools change.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use itertools::{Itertools, iproduct};
use serde_json::{Value, json};

use crate::pair::{NODES, Pair, list};
use crate::support::*;

const POOLS: usize = 2;

/// Each range has a /26 and a /122 within it, and most reach past those.
fn random_pool(n: usize, random: &mut Rng) -> Object {
    let v4 = random.choice([".0/24", ".2-198.18.N.254", ".61-198.18.N.130"]).unwrap();
    let v6 = random.choice(["::/120", "::2-2001:db8:N::fe"]).unwrap();
    let ranges = [format!("198.18.N{v4}"), format!("2001:db8:N{v6}")]
        .map(|address| address.replace('N', &n.to_string()));
    // The first assigns unasked, and the others only to the Services that name them.
    address_pool(&format!("p{n}"), &[&ranges[0], &ranges[1]])
        .label("number", &n.to_string())
        .set("spec.autoAssign", n == 0)
}

fn random_advertisement(random: &mut Rng) -> Object {
    let name = random.choice(["a", "b"]).unwrap();
    let mut advertisement =
        if random.bool() { l2_advertisement(name) } else { bgp_advertisement(name) };
    let matching = |key: &str, value: &str| json!([{"matchLabels": {key: value}}]);
    let pool = random.usize(..POOLS).to_string();
    let mut fields = vec![
        ("ipAddressPools", json!([format!("p{pool}")])),
        ("ipAddressPoolSelectors", matching("number", &random.usize(..POOLS).to_string())),
        ("nodeSelectors", matching(ZONE_LABEL, random.choice(["a", "b", "c"]).unwrap())),
    ];
    if advertisement.0["kind"] == "BGPAdvertisement" {
        fields.extend([
            ("peers", json!([random.choice(["v4", "v6"])])),
            ("communities", json!([random.choice(["64512:7", "large:1:2:3"])])),
        ]);
        // MetalLB refuses two preferences for one prefix.
        advertisement = advertisement.set("spec.localPref", 50);
    }
    if advertisement.0["kind"] == "BGPAdvertisement" && random.bool() {
        advertisement = advertisement
            .set("spec.aggregationLength", random.u8(26..32))
            .set("spec.aggregationLengthV6", random.u8(122..128));
    } else {
        fields.push(("serviceSelectors", matching("tier", "1")));
    }
    fields.retain(|_| random.u8(..3) == 0);
    fields
        .into_iter()
        .fold(advertisement, |it, (field, value)| it.set(&format!("spec.{field}"), value))
}

fn random_slices(service: &Object, random: &mut Rng) -> Vec<Object> {
    // Beside a ready endpoint, MetalLB alone draws a `Local` Service's traffic to a terminating one.
    let is_local = service.0["spec"]["externalTrafficPolicy"] == "Local";
    let serving = random
        .choice([["", ""], ["", ""], ["draining"; 2], ["", if is_local { "" } else { "draining" }]])
        .unwrap();
    let endpoints = (0..random.u8(..4)).map(|_| {
        (random.usize(1..=NODES), random.choice([serving[0], serving[1], "unready"]).unwrap())
    });
    let endpoints = endpoints.enumerate().collect_vec();
    let of_family = |cluster_ip: &Value| {
        let is_ipv6 = cluster_ip.as_str().unwrap().contains(':');
        let endpoint = |(at, (node, condition)): &(usize, (usize, &str))| {
            let (v4, v6) = subnet(*node);
            format!("{}{} n{node} {condition}", if is_ipv6 { v6 } else { v4 }, 3 + at)
        };
        let family = if is_ipv6 { "IPv6" } else { "IPv4" };
        (slice(name_of(service), &endpoints.iter().map(endpoint).collect_vec())
            .set("addressType", family))
        .named(&format!("{}-{}", name_of(service), family.to_lowercase()))
    };
    service.0["spec"]["clusterIPs"].as_array().unwrap().iter().map(of_family).collect()
}

fn name_of(object: &Object) -> &str {
    object.0["metadata"]["name"].as_str().unwrap()
}

/// A line for each prefix that a node sends to a peer, and one for each attribute of that.
fn routes(kube: &Kube) -> BTreeSet<String> {
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let mut routes = BTreeSet::new();
    for (name, configuration) in list(kube, "/apis/frrk8s.metallb.io/v1beta1/frrconfigurations") {
        for neighbor in items(&configuration["spec"]["bgp"]["routers"][0]["neighbors"]) {
            let (node, peer, sent) =
                (&name[name.len() - 2..], &neighbor["address"], &neighbor["toAdvertise"]);
            for group in [
                vec![sent["allowed"].clone()],
                items(&sent["withCommunity"]),
                items(&sent["withLocalPref"]),
            ]
            .concat()
            {
                // frr-k8s sends a peer only the prefixes of the session's family.
                let is_sent = |prefix: &Value| {
                    prefix.to_string().contains(':') == peer.to_string().contains(':')
                };
                let line = |prefix| {
                    format!("{node} {peer} {prefix} {} {}", group["community"], group["localPref"])
                };
                routes.extend(items(&group["prefixes"]).into_iter().filter(is_sent).map(line));
            }
        }
    }
    routes
}

/// Each Service's announcer under MetalLB, and under the agent.
fn announcers(Pair { sides: [theirs, ours], .. }: &Pair) -> [BTreeMap<String, String>; 2] {
    let text = |value: &Value| value.as_str().map(String::from);
    let statuses = list(theirs, "/apis/metallb.io/v1beta1/servicel2statuses").into_values();
    let services = list(ours, "/api/v1/services").into_iter();
    [
        statuses
            .filter_map(|status| {
                text(&status["status"]["serviceName"]).zip(text(&status["status"]["node"]))
            })
            .collect(),
        services
            .filter_map(|(name, service)| {
                Some((name, text(&service["metadata"]["annotations"][ANNOUNCER])?))
            })
            .collect(),
    ]
}

#[derive(Default)]
struct Comparison {
    services: Vec<Object>,
    pools: Vec<Object>,
    advertisements: Vec<Object>,
    last_announcers: BTreeMap<String, String>,
    counts: BTreeMap<&'static str, usize>,
}

impl Comparison {
    fn count(&mut self, what: &'static str, times: usize) {
        *self.counts.entry(what).or_default() += times;
    }

    /// Describes the step.
    fn step(&mut self, pair: &mut Pair, random: &mut Rng) -> String {
        let some_service = random.usize(..self.services.len().max(1));
        match random.u8(..12) {
            0..4 => {
                let advertisement = random_advertisement(random);
                let is_replaced = |old: &mut Object| {
                    (&old.0["kind"], name_of(old))
                        == (&advertisement.0["kind"], name_of(&advertisement))
                };
                self.advertisements.extract_if(.., is_replaced).for_each(drop);
                pair.put(&advertisement);
                self.advertisements.push(advertisement.clone());
                advertisement.0.to_string()
            }
            4 => self.rename_pool(pair, random.usize(..POOLS)),
            5 if !self.services.is_empty() => self.overwrite_status(pair, some_service, random),
            6..9 if !self.services.is_empty() => {
                let slices = random_slices(&self.services[some_service], random);
                slices.iter().for_each(|slice| pair.put(slice));
                slices[0].0.to_string()
            }
            _ => {
                let policy = random.choice(["SingleStack", "RequireDualStack"]).unwrap();
                let mut service = (pair.service("default", policy, random.bool()))
                    .label("tier", random.choice(["1", "2"]).unwrap())
                    .set(
                        "spec.externalTrafficPolicy",
                        random.choice(["Cluster", "Local"]).unwrap(),
                    );
                if random.u8(..3) == 0 {
                    let prefix = random.choice(["metallb.io", "metallb.universe.tf"]).unwrap();
                    service = service
                        .annotate(&format!("{prefix}/address-pool"), name_of(&self.pools[1]));
                }
                random_slices(&service, random)
                    .iter()
                    .chain([&service])
                    .for_each(|object| pair.put(object));
                self.services.push(service.clone());
                service.0.to_string()
            }
        }
    }

    /// A Service that names the pool loses its address under MetalLB alone.
    fn rename_pool(&mut self, pair: &mut Pair, at: usize) -> String {
        let old = self.pools[at].clone();
        self.pools[at] = old.clone().named(&format!("{}x", name_of(&old)));
        let naming = self
            .services
            .extract_if(.., |service| at == 1 && service.0["metadata"]["annotations"].is_object())
            .collect_vec();
        let before =
            naming.iter().map(|service| ingress_ips(&pair.sides[1].get(service))).collect_vec();
        pair.put(&self.pools[at]);
        pair.delete(&old);
        for (service, addresses) in naming.iter().zip(before) {
            becomes([String::new(), addresses], || {
                pair.sides.each_ref().map(|kube| ingress_ips(&kube.get(service)))
            });
            self.count("kept through a renaming, where MetalLB drops the address", 1);
        }
        naming.iter().for_each(|service| pair.delete(service));
        self.count("renamed pools", 1);
        format!("{} is renamed", name_of(&old))
    }

    /// MetalLB takes any address of a pool for the Service's own, and replaces any other with the lowest.
    fn overwrite_status(&mut self, pair: &mut Pair, at: usize, random: &mut Rng) -> String {
        let service = self.services.swap_remove(at);
        let before = ingress_ips(&pair.sides[1].get(&service));
        let foreign = random.choice(["172.18.0.1", "198.18.0.100"]).unwrap();
        let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": foreign}]}}});
        for kube in &pair.sides {
            kube.request("PATCH", &format!("{}/status", paths(&service.0).1), &status).unwrap();
        }
        pair.settle();
        becomes(before.clone(), || ingress_ips(&pair.sides[1].get(&service)));
        let is_moved = ingress_ips(&pair.sides[0].get(&service)) != before;
        self.count(
            "kept through another's write, where MetalLB moves the address",
            is_moved.into(),
        );
        pair.delete(&service);
        format!("the status of {} gets {foreign}", name_of(&service))
    }

    fn compare(&mut self, pair: &mut Pair, step: &str) {
        pair.agree(step);
        let mut agreed = Default::default();
        becomes((step, Vec::new()), || {
            let [their_routes, our_routes] = pair.sides.each_ref().map(routes);
            let side =
                |route| if our_routes.contains(route) { "only ours" } else { "only MetalLB's" };
            let mut differences = their_routes
                .symmetric_difference(&our_routes)
                .map(|line| format!("{}: {line}", side(line)))
                .collect_vec();
            let [theirs, ours] = announcers(pair);
            let mut stayed = 0;
            for name in theirs
                .keys()
                .chain(ours.keys())
                .unique()
                .filter(|&key| theirs.get(key) != ours.get(key))
            {
                // MetalLB moves an address to a better node that turns up, and so resets its connections.
                if theirs.contains_key(name)
                    && ours.contains_key(name)
                    && ours.get(name) == self.last_announcers.get(name)
                {
                    stayed += 1;
                } else {
                    differences.push(format!(
                        "{name}: MetalLB {:?}, ours {:?}",
                        theirs.get(name),
                        ours.get(name)
                    ));
                }
            }
            agreed = (our_routes, ours, stayed);
            (step, differences)
        });
        let (routes, announcers, stayed): (BTreeSet<String>, BTreeMap<_, _>, usize) = agreed;
        self.count("routes", routes.len());
        self.count(
            "aggregates",
            routes.iter().filter(|route| !route.contains("/32") && !route.contains("/128")).count(),
        );
        self.count("announcers", announcers.len());
        self.count("announcers that stay, where MetalLB moves", stayed);
        self.last_announcers = announcers;
    }
}

#[test]
fn metallbs_speakers_and_the_agent_announce_the_same() {
    let (mut pair, mut comparison) = (Pair::start(), Comparison::default());
    let peers = [("v4", "192.0.2.1"), ("v6", "2001:db8::1")];
    peers
        .iter()
        .for_each(|(name, address)| pair.put(&bgp_peer(name, address).set("spec.peerASN", 64512)));
    let first_seed = setting("SEED", 1);
    for (seed, step) in iproduct!(first_seed..first_seed + setting("ROUNDS", 4), 0..30) {
        let random = &mut Rng::with_seed(100 * seed + step);
        if step == 0 {
            let Comparison { services, advertisements, pools, .. } = &mut comparison;
            services
                .drain(..)
                .chain(advertisements.drain(..))
                .chain(pools.drain(..))
                .for_each(|object| pair.delete(&object));
            pools.extend((0..POOLS).map(|n| random_pool(n, random)));
            pools.iter().for_each(|pool| pair.put(pool));
            pair.agree("new pools");
        }
        let described = comparison.step(&mut pair, random);
        comparison.compare(&mut pair, &format!("seed {seed}, step {step}: {described}"));
    }
    println!("summed over the steps: {:#?}", comparison.counts);
    assert_eq!(
        comparison.counts.values().filter(|&&count| count > 0).count(),
        7,
        "the steps did not have every outcome"
    );
}
