//! RoCEv2 between hosts, which are network namespaces. It takes root to make them.

mod address;
mod isolation;
mod ports;
