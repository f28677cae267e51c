//! What one node does for an egress service.

use std::net::IpAddr;
use std::rc::Rc;

use ipnet::IpNet;
use itertools::{Itertools, chain};
use serde::{Deserialize, Serialize};

use super::model::{EVERY_NODE, Model};

#[derive(Debug, Default, PartialEq)]
pub struct Hosted {
    pub pods: Vec<(IpAddr, HostedPod)>,
    /// The sources that use a routing table, each with its number.
    pub tables: Vec<(IpAddr, u32)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum HostedPod {
    /// It leaves with its own address.
    Untranslated,
    Snat {
        source: IpAddr,
        /// The destinations left alone.
        except: Rc<[IpNet]>,
    },
}

impl HostedPod {
    pub fn source(&self) -> Option<IpAddr> {
        match self {
            Self::Untranslated => None,
            Self::Snat { source, .. } => Some(*source),
        }
    }
}

impl Hosted {
    pub fn on(node: &str, model: &Model) -> Self {
        let everywhere = model.leaves_from_every_node();
        if model.host.as_deref() != Some(if everywhere { EVERY_NODE } else { node }) {
            return Self::default();
        }
        let pods = model.pods.iter().filter(|(_, at)| !everywhere || at.as_deref() == Some(node));
        let (pods, except) =
            (pods.map(|(&pod, _)| pod), Rc::from(IpNet::aggregate(&model.spec.except)));
        let treatment = |pod: IpAddr| {
            let source = model.sources.iter().find(|source| source.is_ipv4() == pod.is_ipv4());
            let snat = source.map(|&source| HostedPod::Snat { source, except: Rc::clone(&except) });
            Some((pod, if everywhere { HostedPod::Untranslated } else { snat? }))
        };
        // A reply to a client whom the host passed to the cluster IP is routed with that source.
        let routed = chain(pods.clone(), model.cluster_ips.iter().copied());
        Self {
            tables: routed.cartesian_product(model.routing_table).collect(),
            pods: pods.filter_map(treatment).collect(),
        }
    }
}
