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

use super::{Changed, Liveness, RequestError, State, Watches};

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

    /// Not to be held across an `await`.
    pub fn state(&self) -> Ref<'_, State> {
        self.state.borrow()
    }

    /// Not to be held across an `await`.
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
            self.failure.borrow().clone().map_or(Ok(()), Err)?;
            subscription.wait().await;
        }
        Ok(())
    }

    /// Waits until the state is loaded, unless the API server is down, or has sent no list at all
    /// within `patience`. One that has sent some is given ten times as long.
    pub async fn try_to_load(&self, patience: Duration) {
        let subscription = self.subscribe();
        let is_down = || self.failure.borrow().as_ref().is_some_and(RequestError::is_transient);
        let outcome = async || {
            while !self.is_loaded() && !is_down() {
                subscription.wait().await;
            }
        };
        if timeout(patience, outcome()).await.is_err() && self.watches().has_loaded_any() {
            timeout(patience * 9, outcome()).await.ok();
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
            let (mut watches, mut state) = (self.watches(), self.state.borrow_mut());
            let mut changed = Changed::default();
            while let Some(news) = next.take().or_else(|| watches.try_next()) {
                match news {
                    Ok(update) => watches.apply(update, &mut state, &mut changed),
                    Err(error) => {
                        warn!("{error}");
                        self.failure.replace(Some(error));
                    }
                }
            }
            changed.complaints.iter().for_each(|complaint| warn!("{complaint}"));
            if changed.egress_names {
                watches.follow_pods(&mut state);
            }
            watches.follow_networks(&state);
            watches.follow_unlabelled(&mut state, &mut changed, was_loaded);
            if was_loaded {
                state.add_contenders(&mut changed);
            }
            self.publish(was_loaded.then_some(&changed));
        }
    }

    pub fn set_liveness(&self, liveness: Liveness) {
        // After a cut, the API server's retransmissions have backed off for about as long as it lasted. The
        // leader may give this node an address meanwhile, so it must not wait for those.
        let is_back = self.state().liveness.is_fenced && !liveness.is_fenced;
        if is_back && self.has_joined.replace(true) {
            self.watches().renew();
        }
        let mut changed = Changed::default();
        self.state.borrow_mut().set_liveness(liveness, &mut changed);
        self.publish(self.is_loaded().then_some(&changed));
    }

    fn publish(&self, changed: Option<&Changed>) {
        self.subscriptions.borrow_mut().retain(|it| Rc::strong_count(it) > 1);
        for subscription in self.subscriptions.borrow().iter() {
            changed.inspect(|changed| subscription.changed.borrow_mut().merge(changed));
            subscription.arrived.notify_one();
        }
    }
}

impl Subscription {
    pub fn take(&self) -> Changed {
        self.changed.take()
    }

    /// Waits until the watches have had news. Safe to cancel.
    pub async fn wait(&self) {
        self.arrived.notified().await;
    }
}
