//! RoCEv2 between hosts, which are network namespaces. It takes root to make them.

mod address;
mod congestion;
mod connections;
mod delayed_acks;
mod ends;
mod guest;
mod inside;
mod isolation;
mod jobs;
mod killed;
mod link_events;
mod loss;
mod mpi;
mod pingpong;
mod ports;
mod rails;
mod slurm;
mod soft_roce;
mod wireshark;

pub use guest::Guest;
