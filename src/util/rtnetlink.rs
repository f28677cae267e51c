//! A connection to the kernel's routing netlink.

use anyhow::Context;
use tokio_util::task::AbortOnDropHandle;

/// The socket closes when this is dropped.
pub struct Connection {
    pub handle: rtnetlink::Handle,
    _task: AbortOnDropHandle<()>,
}

impl Connection {
    pub fn open() -> anyhow::Result<Self> {
        let (task, handle, _notifications) =
            rtnetlink::new_connection().context("cannot open a netlink socket")?;
        Ok(Self { handle, _task: AbortOnDropHandle::new(tokio::spawn(task)) })
    }
}
