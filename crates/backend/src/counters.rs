//! A device's counters.

use serde::{Deserialize, Serialize};
use std::ops::AddAssign;

macro_rules! counters {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
        #[serde(default)]
        #[repr(C)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }

        impl AddAssign for $name {
            fn add_assign(&mut self, other: Self) {
                $(self.$field += other.$field;)*
            }
        }
    };
}

counters! {
    /// Messages that succeeded in one direction.
    Traffic {
        /// SENDs, datagrams included.
        sends: u64,
        /// RDMA WRITEs.
        writes: u64,
        /// RDMA READs.
        reads: u64,
        /// Atomics.
        atomics: u64,
        /// Payload bytes.
        bytes: u64,
    }
}

counters! {
    /// A device's totals since it was opened.
    Counters {
        /// Requests that this device made.
        requested: Traffic,
        /// Requests that this device served.
        served: Traffic,
        /// Requests executed through a direct mapping. The peer does not count them as served.
        direct: u64,
        /// RNR NAKs that this device received.
        rnr_naks_received: u64,
        /// RNR NAKs that this device sent.
        rnr_naks_sent: u64,
        /// Retransmissions after a timeout.
        retries: u64,
        /// Datagrams that were not delivered.
        datagrams_dropped: u64,
        /// RoCE packets sent.
        packets_sent: u64,
        /// RoCE packets received.
        packets_received: u64,
        /// Received packets that were damaged, malformed or accepted by no QP.
        packets_rejected: u64,
        /// QPs that entered the error state other than by `modify_qp`.
        failures: u64,
        /// Times that the progress thread ran the device in place of the program.
        wakeups: u64,
        /// Requested WRITEs that reached a sleeping peer by a cross-memory write.
        inlet_writes: u64,
    }
}
