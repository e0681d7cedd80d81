//! The two transports: shared memory within a host, and RoCEv2 between hosts.

pub mod roce;
pub mod shm;
