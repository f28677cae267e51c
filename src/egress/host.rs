//! What one node does for an egress service.

use std::net::IpAddr;
use std::rc::Rc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::model::{EVERY_NODE, Model};
use crate::util::RangesId;
use crate::util::net::Family;

#[derive(Debug, Default, PartialEq)]
pub struct Hosted {
    pub pods: Vec<(IpAddr, HostedPod)>,
    /// The destinations that the pods leave alone, if there are any. There may be thousands, so a pod only names them.
    pub exceptions: Option<(RangesId, Rc<[IpNet]>)>,
    /// The sources that use a routing table, each with its number.
    pub tables: Vec<(IpAddr, u32)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum HostedPod {
    /// The pod leaves with its own address.
    Untranslated,
    Snat {
        source: IpAddr,
        except: Option<RangesId>,
    },
    /// The pod fails closed, and runs on this node, which has no source for it. OVN may send its traffic here
    /// all the same while a change of hosts is under way, and ovnkube would let that out as the node.
    Blocked {
        except: Option<RangesId>,
    },
}

impl HostedPod {
    pub fn except(&self) -> Option<RangesId> {
        match self {
            Self::Untranslated => None,
            Self::Snat { except, .. } | Self::Blocked { except } => *except,
        }
    }

    pub fn source(&self) -> Option<IpAddr> {
        match self {
            Self::Untranslated | Self::Blocked { .. } => None,
            Self::Snat { source, .. } => Some(*source),
        }
    }
}

impl Hosted {
    pub fn on(node: &str, model: &Model) -> Self {
        let everywhere = model.leaves_from_every_node();
        let own_host_name = if everywhere { EVERY_NODE } else { node };
        let is_host = model.host.as_deref() == Some(own_host_name);
        let mut hosted = Self::default();
        let left_alone = IpNet::aggregate(&model.spec.left_alone());
        if !left_alone.is_empty() {
            hosted.exceptions = Some((RangesId::new(&left_alone), left_alone.into()));
        }
        let except = hosted.exceptions.as_ref().map(|&(id, _)| id);
        let mut routed: Vec<IpAddr> = Vec::new();
        for (&pod, pods_node) in &model.pods {
            let is_own = pods_node.as_deref() == Some(node);
            let source = model.source_in(Family::of(pod));
            let treatment = if everywhere {
                if !is_host || !is_own {
                    continue;
                }
                HostedPod::Untranslated
            } else if is_host && let Some(source) = source {
                HostedPod::Snat { source, except }
            } else if is_own && model.spec.fail_closed {
                HostedPod::Blocked { except }
            } else {
                continue;
            };
            routed.push(pod);
            hosted.pods.push((pod, treatment));
        }
        if is_host && let Some(table) = model.routing_table {
            // A reply to a client whom the host passed to the cluster IP is routed with that source.
            routed.extend(&model.cluster_ips);
            hosted.tables = routed.into_iter().map(|source| (source, table)).collect();
        }
        hosted
    }
}
