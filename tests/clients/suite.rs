//! Other people's programs under `bnxt-re run`. Run these with `scripts/test-clients`.

mod activity;
#[allow(dead_code)]
mod harness;
#[allow(dead_code)]
mod network;

mod backends;
mod check;
mod cluster;
mod comm;
mod conformance;
mod explanations;
mod faults;
mod gallery;
mod gloo;
mod hosts;
mod launcher;
mod libfabric;
mod limits;
mod mpich;
mod netlink;
mod nic_faults;
mod perftest;
mod pingpong;
mod privileges;
mod process;
mod rdma_cm;
mod removal;
mod runners;
mod stock;
mod sysfs;
mod taken_away;
mod threads;
mod top;
mod trace;
mod ucx;
mod verbs;
