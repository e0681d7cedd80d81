//! Finding the post that led to each arrival and each CQE.

use crate::trace::record::Record;
use crate::trace::roster::Roster;
use crate::trace::spool::Entry;
use bnxt_re_emulator::transport::shm::{Route, Tag};
use bnxt_re_hw::{Cqe, CqeType, Psn, RequesterCqe, WqeBytes, WqeType};
use std::collections::{HashMap, VecDeque};
use zerocopy::IntoBytes;

/// From one entry to a later one, by their places in the list.
#[derive(Clone, Copy)]
pub struct Arrow {
    pub from: usize,
    pub to: usize,
}

/// A way in which a later record names a post.
#[derive(PartialEq, Eq, Hash)]
enum Name {
    Packet { fabric: u64, qp: u32, psn: Psn },
    Index { writer: u64, qp: u32, index: u32 },
    Slot { writer: u64, qp: u32, slot: u32 },
    Tag { writer: u64, is_shared: bool, queue: u32, tag: u32 },
}

/// The posts, where they were recorded, of what a QP is receiving.
#[derive(Default)]
struct Inbox {
    arriving: Option<usize>,
    awaiting_cqes: VecDeque<Option<usize>>,
}

#[derive(Default)]
struct Matcher {
    roster: Roster,
    posts: HashMap<Name, usize>,
    inboxes: HashMap<(u64, u32), Inbox>,
}

/// The arrows, in the order of their heads.
pub fn find(entries: &[Entry<'_>]) -> Vec<Arrow> {
    let (mut matcher, mut arrows) = (Matcher::default(), Vec::new());
    for (to, entry) in entries.iter().enumerate() {
        let causes = Record::parse(entry).map(|record| matcher.causes(to, entry.writer, record));
        arrows.extend(causes.into_iter().flatten().flatten().map(|from| Arrow { from, to }));
    }
    arrows
}

impl Matcher {
    fn causes(&mut self, place: usize, writer: u64, record: Record<'_>) -> [Option<usize>; 2] {
        self.roster.note(writer, record);
        let fabric = self.roster.fabric(writer);
        let packet = |route: Route| Name::Packet { fabric, qp: route.from(), psn: route.psn() };
        match record {
            Record::Send(info, _) => {
                let qp = info.qp();
                self.posts.insert(Name::Packet { fabric, qp, psn: info.psn() }, place);
                self.posts.insert(Name::Index { writer, qp, index: info.next_index() }, place);
                self.posts.insert(Name::Slot { writer, qp, slot: info.slot() }, place);
            }
            Record::Receive(info, words) => {
                if let Some(wqe) = WqeBytes::new(words.as_bytes(), false) {
                    let (is_shared, queue) = (info.is_shared(), info.queue());
                    let tag = wqe.receive_header().tag.get() & bnxt_re_hw::ReceiveHeader::TAG_MASK;
                    self.posts.insert(Name::Tag { writer, is_shared, queue, tag }, place);
                }
            }
            Record::Served { route, tag, .. } => {
                let inbox = self.inboxes.entry((writer, route.to())).or_default();
                if tag.first() || tag.datagram() {
                    inbox.arriving = self.posts.remove(&packet(route));
                }
                return [inbox.served(tag), None];
            }
            Record::Refused { route, tag, .. } if tag.first() || tag.datagram() => {
                return [self.posts.get(&packet(route)).copied(), None];
            }
            Record::Refused { route, .. } => {
                return [
                    self.inboxes.get(&(writer, route.to())).and_then(|inbox| inbox.arriving),
                    None,
                ];
            }
            Record::Completion { cqe, .. } => return self.completed(writer, cqe),
            Record::Device { .. } | Record::Qp { .. } | Record::Doorbell(_) => {}
        }
        [None; 2]
    }

    fn completed(&mut self, writer: u64, cqe: Cqe) -> [Option<usize>; 2] {
        let Some(info) = self.roster.owner(writer, &cqe) else { return [None; 2] };
        let (qp, has_failed) = (info.number(), cqe.control.status() != 0);
        match cqe.control.kind() {
            CqeType::REQUESTER => {
                let index = RequesterCqe::from_words(cqe.body).index.get().into();
                let name = match has_failed && info.is_variable() {
                    true => Name::Slot { writer, qp, slot: index },
                    false => Name::Index { writer, qp, index },
                };
                [self.posts.remove(&name), None]
            }
            CqeType::RC_RECEIVE | CqeType::UD_RECEIVE => {
                let (is_shared, tag) = (info.has_srq(), cqe.control.tag());
                let queue = if is_shared { info.srq() } else { qp };
                let inbox = self.inboxes.get_mut(&(writer, qp)).filter(|_| !has_failed);
                let send = inbox.and_then(|inbox| inbox.awaiting_cqes.pop_front()?);
                [send, self.posts.remove(&Name::Tag { writer, is_shared, queue, tag })]
            }
            _ => [None; 2],
        }
    }
}

impl Inbox {
    /// The post whose arrow ends at this fragment. That of a message with a CQE ends there.
    fn served(&mut self, tag: Tag) -> Option<usize> {
        if !tag.last() && !tag.datagram() {
            return None;
        }
        if tag.kind().is_send() || tag.kind() == WqeType::RDMA_WRITE_WITH_IMM {
            self.awaiting_cqes.push_back(self.arriving.take());
        }
        self.arriving.take()
    }
}
