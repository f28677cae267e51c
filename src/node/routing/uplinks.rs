//! Finds the interfaces by which the gateway bridge reaches the network. Only counters need them, so the rules never
//! wait for Open vSwitch to tell.

use std::time::Duration;

use futures::FutureExt;
use nix::net::if_::if_nametoindex;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::util::is_name;
use crate::util::ovs::OpenVswitch;

const RETRY_PAUSE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Uplinks {
    listing: Option<AbortOnDropHandle<anyhow::Result<Vec<String>>>>,
    paused_until: Option<Instant>,
}

impl Uplinks {
    /// Starts to list a bridge's uplinks, unless that is under way or has failed lately.
    pub fn request(&mut self, ovs: &OpenVswitch, bridge: &str) {
        if self.listing.is_none() && self.paused_until.is_none_or(|end| end <= Instant::now()) {
            self.listing =
                Some(AbortOnDropHandle::new(tokio::spawn(list(ovs.clone(), bridge.to_owned()))));
        }
    }

    /// The outcome of the request, once it has ended.
    pub fn take(&mut self) -> Option<anyhow::Result<Vec<String>>> {
        let ended = self.listing.take_if(|listing| listing.is_finished())?.now_or_never()?;
        Some(ended.map_err(anyhow::Error::from).flatten())
    }

    pub fn pause(&mut self) {
        self.paused_until = Some(Instant::now() + RETRY_PAUSE);
    }
}

async fn list(ovs: OpenVswitch, bridge: String) -> anyhow::Result<Vec<String>> {
    let interfaces = ovs.vsctl(&["list-ifaces", &bridge]).await?;
    // A patch port is no interface of the kernel's.
    let uplinks = interfaces.lines().filter(|&name| is_name(name) && if_nametoindex(name).is_ok());
    Ok(uplinks.map(String::from).collect())
}
