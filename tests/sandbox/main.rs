//! Real packets, in each form of the sandbox. `make test-sandbox` and `make test-cluster` run them.

#[path = "../support/mod.rs"]
#[macro_use]
mod support;

mod adoption;
mod chaos;
mod chart;
mod controls;
mod cost;
mod doctor;
mod e2e;
mod egress;
mod failover;
mod hand_over;
mod idling;
mod incidents;
mod lab;
mod liveness;
mod matrix;
mod metallb;
mod moves;
mod networks;
mod on_demand;
mod openshift;
mod ovnkube;
mod pools;
mod restrictions;
mod selection;
mod services;
mod slow_command;
mod steering;
mod traffic;
mod upstream;
