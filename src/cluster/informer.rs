//! One set of watches and one state, shared by the loops of a process. Each loop takes the changes
//! at its own pace, so one that waits for a hung peer holds up no other.

use std::cell::{Cell, Ref, RefCell, RefMut};
use std::convert::Infallible;
use std::future::poll_fn;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::timeout;
use tracing::warn;

use super::{Changed, State, Watches};
use crate::failover::api::Liveness;
use crate::kube::RequestError;

pub struct Informer {
    watches: RefCell<Watches>,
    state: RefCell<State>,
    subscriptions: RefCell<Vec<Rc<Subscription>>>,
    /// The last failure of a list or a watch.
    failure: RefCell<Option<RequestError>>,
    /// Whether the fence with which every node starts has been lifted.
    has_joined: Cell<bool>,
}

/// The changes that one loop has not seen. There are none until the state is loaded, so each loop
/// starts by going through all of it.
#[derive(Default)]
pub struct Subscription {
    changed: RefCell<Changed>,
    arrived: Notify,
}

impl Informer {
    pub fn new(watches: Watches) -> Self {
        Self {
            watches: watches.into(),
            state: Default::default(),
            subscriptions: Default::default(),
            failure: Default::default(),
            has_joined: Cell::new(false),
        }
    }

    pub fn subscribe(&self) -> Rc<Subscription> {
        let subscription = Rc::<Subscription>::default();
        self.subscriptions.borrow_mut().push(subscription.clone());
        subscription
    }

    /// The borrow must not be held across an `await`, because the other loops share it.
    pub fn state(&self) -> Ref<'_, State> {
        self.state.borrow()
    }

    /// The borrow must not be held across an `await`, because the other loops share it.
    pub fn watches(&self) -> RefMut<'_, Watches> {
        self.watches.borrow_mut()
    }

    pub fn is_loaded(&self) -> bool {
        self.watches().are_loaded()
    }

    /// Waits until the state is loaded and passes a test.
    pub async fn until(&self, test: impl Fn(&State) -> bool) {
        let subscription = self.subscribe();
        while !(self.is_loaded() && test(&self.state())) {
            subscription.wait().await;
            subscription.take();
        }
    }

    /// Waits until every kind that is watched has been listed, or fails with the first error.
    pub async fn load(&self) -> Result<(), RequestError> {
        let subscription = self.subscribe();
        while !self.watches().are_all_loaded() {
            let failure = self.failure.borrow().clone();
            if let Some(error) = failure {
                return Err(error);
            }
            subscription.wait().await;
        }
        Ok(())
    }

    /// Waits until the state is loaded, unless the API server is down, or has sent no list at all
    /// within `patience`. A server that has sent some is given ten times as long.
    pub async fn try_to_load(&self, patience: Duration) {
        let subscription = self.subscribe();
        let is_down = || self.failure.borrow().as_ref().is_some_and(RequestError::is_transient);
        let loaded_or_down = async || {
            while !self.is_loaded() && !is_down() {
                subscription.wait().await;
            }
        };
        if timeout(patience, loaded_or_down()).await.is_err() && self.watches().has_loaded_any() {
            timeout(patience * 9, loaded_or_down()).await.ok();
        }
    }

    /// Runs `work`, and keeps the state up to date meanwhile.
    pub async fn run_beside<T>(&self, work: impl Future<Output = T>) -> T {
        tokio::select! {
            // A loop that wakes should find the state up to date.
            biased;
            never = self.run() => match never {},
            outcome = work => outcome,
        }
    }

    async fn run(&self) -> Infallible {
        loop {
            let was_loaded = self.is_loaded();
            let mut next = Some(poll_fn(|context| self.watches().poll_next(context)).await);
            let mut watches = self.watches();
            let mut state = self.state.borrow_mut();
            let mut changed = Changed::default();
            while let Some(event) = next.take().or_else(|| watches.try_next()) {
                match event {
                    Ok(update) => watches.apply(update, &mut state, &mut changed),
                    Err(error) => {
                        warn!("{error}");
                        self.failure.replace(Some(error));
                    }
                }
            }
            for error in &changed.errors {
                warn!("{error}");
            }
            if changed.egress_names {
                watches.follow_pods(&mut state);
            }
            watches.follow_networks(&state);
            watches.follow_unlabelled(&mut state, &mut changed, was_loaded);
            if was_loaded {
                state.add_contenders(&mut changed);
                self.publish(&changed);
            }
            self.wake_subscribers();
        }
    }

    pub fn set_liveness(&self, liveness: Liveness) {
        // When a node has been cut off, the API server's retransmissions have backed off for about as long as that
        // lasted. The leader may give this node an address meanwhile, so the watches must not wait for them.
        let is_back = self.state().liveness.is_fenced && !liveness.is_fenced;
        if is_back && self.has_joined.replace(true) {
            self.watches().renew();
        }
        let mut changed = Changed::default();
        self.state.borrow_mut().set_liveness(liveness, &mut changed);
        if self.is_loaded() {
            self.publish(&changed);
        }
        self.wake_subscribers();
    }

    /// Adds the changes to what each loop has yet to see.
    fn publish(&self, changed: &Changed) {
        self.drop_abandoned_subscriptions();
        for subscription in self.subscriptions.borrow().iter() {
            subscription.changed.borrow_mut().merge(changed);
        }
    }

    /// A subscription that only the informer still holds has lost its loop.
    fn drop_abandoned_subscriptions(&self) {
        self.subscriptions.borrow_mut().retain(|subscription| Rc::strong_count(subscription) > 1);
    }

    fn wake_subscribers(&self) {
        self.drop_abandoned_subscriptions();
        for subscription in self.subscriptions.borrow().iter() {
            subscription.arrived.notify_one();
        }
    }
}

impl Subscription {
    pub fn take(&self) -> Changed {
        self.changed.take()
    }

    /// Waits until the watches have had an event. Safe to cancel.
    pub async fn wait(&self) {
        self.arrived.notified().await;
    }
}
