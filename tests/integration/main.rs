//! The built program against real servers.

#[path = "../support/mod.rs"]
#[macro_use]
mod support;

mod api_server;
mod bad_input;
mod chart;
mod chart_install;
mod check;
mod churn;
mod convergence;
mod database;
mod drift;
mod egress;
mod events;
mod explain;
mod faults;
mod fuzz;
mod hand_over;
mod layout;
mod lifecycle;
mod manifests;
mod metallb;
mod model;
mod networks;
mod one_shot;
mod openshift;
mod pool_history;
mod pools;
mod reference;
mod released;
mod replicas;
mod scale;
mod services;
mod settings;
mod sidecar;
mod stored;
mod tls;
