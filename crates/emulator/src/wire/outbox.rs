//! An engine's packets that wait to leave, and its end of the network.

use crate::context::{Context, Deferred};
use crate::links::Links;
use crate::port::Destination;
use crate::transport::roce::{Batch, Envelope, Port};
use bnxt_re_backend::QpNum;

/// Enough for two of the kernel's largest segmented sends.
const OUTGOING_BYTES: usize = 144 << 10;
/// With that, what half of a lane is sure to hold.
const MOST_PACKETS: usize = 192;
/// This many flushes with no poll between them show a burst of posts.
const BURST: u32 = 4;
/// Eight of its largest coalesced receives.
const INCOMING_BYTES: usize = 512 << 10;

/// Where a QP's packets go.
#[derive(Clone, Copy, Debug)]
pub struct Way {
    pub envelope: Envelope,
    pub is_remote: bool,
}

impl Way {
    pub fn new(destination: &Destination, from: QpNum) -> Self {
        let path = destination.path;
        let envelope = Envelope {
            source_port: 0xc000 | from.0 as u16,
            // No packet with a limit of zero leaves a socket.
            hop_limit: if path.hop_limit == 0 { 64 } else { path.hop_limit },
            traffic_class: path.traffic_class,
            flow_label: path.flow_label,
            ..Envelope::between(destination.source.gid, path.gid)
        };
        Self { envelope, is_remote: destination.is_remote }
    }
}

pub struct Outbox {
    /// For this fabric, and for the network.
    pub batches: [Batch; 2],
    /// Whether a flush has been asked for.
    pub is_due: bool,
    /// The slots of QPs that go on after it.
    pub waiters: Vec<u32>,
    /// How many it has had since the network was last polled.
    pub flushes: u32,
    /// A packet that a fault rule has put behind the next.
    pub overtaken: Option<(Way, Vec<u8>)>,
}

impl Outbox {
    /// Whether there is room for a packet, and for what a fault rule may add to it.
    pub fn has_room(&self) -> bool {
        self.batches.iter().all(|batch| {
            batch.used() + 3 * Batch::LARGEST <= OUTGOING_BYTES
                && batch.entries.len() < MOST_PACKETS
        })
    }

    /// Whether a new request would pay for a system call of its own, with more likely to follow.
    pub fn is_in_burst(&self) -> bool {
        self.flushes >= BURST && !self.is_due
    }

    /// The batch to add to, which leaves when the engine next settles.
    pub fn batch(&mut self, way: Way, cx: &mut Context) -> &mut Batch {
        if !std::mem::replace(&mut self.is_due, true) {
            cx.deferred.push(Deferred::Flush);
        }
        &mut self.batches[usize::from(way.is_remote)]
    }
}

pub struct Wire {
    pub port: Option<Box<dyn Port>>,
    pub outbox: Outbox,
    /// It is taken out while its packets are served.
    pub inbox: Option<Batch>,
    /// The slots of QPs that may owe an ACK.
    pub debtors: Vec<u32>,
    /// The slots of QPs that may have begun to answer a READ.
    pub answerers: Vec<u32>,
    /// How many datagrams have come from the network without their QP's Q_Key.
    pub strangers: u64,
}

impl Links {
    /// The engine's packet link, which is made when first needed.
    pub fn wire(&mut self) -> &mut Wire {
        self.wire.get_or_insert_with(|| {
            let batches = [(); 2].map(|()| Batch::new(OUTGOING_BYTES));
            Box::new(Wire {
                port: None,
                outbox: Outbox {
                    batches,
                    is_due: false,
                    waiters: Vec::new(),
                    flushes: 0,
                    overtaken: None,
                },
                inbox: Some(Batch::new(INCOMING_BYTES)),
                debtors: Vec::new(),
                answerers: Vec::new(),
                strangers: 0,
            })
        })
    }
}
