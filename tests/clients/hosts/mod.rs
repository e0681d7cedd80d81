//! RoCEv2 between hosts, which are network namespaces. It takes root to make them.

mod address;
mod connections;
mod isolation;
mod ports;
