//! Plays a script on real QPs, and compares all that they do with the model.

use crate::model::{Expected, Forecast, Model};
use crate::script::{Kind, MOST_OPERATIONS, Operation, REGION_BYTES, Round, Script};
use crate::support::*;
use bnxt_re::*;
use std::time::Instant;

const POOLED_BYTES: usize = REGION_BYTES + 8;

struct End {
    qp: QueuePair,
    regions: [Region; 2],
    /// Buffers under one key, which the device has already cached.
    pool: Vec<Buffer>,
    model: Model,
    /// The next PSN that it should send.
    psn: u32,
}

impl End {
    fn new(pd: &ProtectionDomain, depth: u32) -> Self {
        let regions = Memory::ALL.map(|memory| memory.region(pd, REGION_BYTES, Access::REMOTE));
        let pool = pd.buffers(MOST_OPERATIONS, POOLED_BYTES).unwrap();
        Self { qp: widest(pd, depth).rc().unwrap(), regions, pool, model: Model::new(), psn: 0 }
    }

    fn connect(&mut self, peer: Endpoint, &Script { mtu, read_depth, .. }: &Script) {
        assert!(move_to(&mut self.qp, QpState::Reset).is_empty(), "a buffer never came back");
        let options = ConnectOptions { mtu, read_depth, min_rnr_timer: 1, ..Default::default() };
        self.qp.connect_with(peer, options).unwrap();
        self.psn = self.qp.endpoint().psn;
    }
}

/// Buffers of these lengths. One alone comes from the pool, and each of several has a new key.
fn take_buffers(
    pool: &mut Vec<Buffer>,
    pd: &ProtectionDomain,
    lengths: &[usize],
    bytes: &[u8],
) -> Buffers {
    let &[len] = lengths else { return scatter(pd, lengths, bytes) };
    let mut buffer = pool.pop().expect("a buffer never came back");
    buffer.set_len(len);
    buffer.fill(0);
    buffer[..bytes.len()].copy_from_slice(bytes);
    buffer.into()
}

fn take_back(pool: &mut Vec<Buffer>, buffers: Buffers) {
    pool.extend(buffers.filter(|buffer| buffer.capacity() == POOLED_BYTES));
}

/// Plays a script, and gives the near device's counters.
pub fn play(script: &Script) -> Counters {
    let net = match script.peer {
        Some(peer) => Net::two_devices(script.profile, peer),
        None => Net::one_device(script.profile),
    };
    let [mut near, mut far] = [&net.near, &net.far].map(|pd| End::new(pd, script.depth));
    let mut connected = false;
    for round in &script.rounds {
        if !connected {
            near.connect(far.qp.endpoint(), script);
            far.connect(near.qp.endpoint(), script);
        }
        let (from, to) =
            if round.from_far_end { (&mut far, &mut near) } else { (&mut near, &mut far) };
        let forecast = to.model.apply(&round.operations, script.mtu.bytes() as usize);
        play_round(round, &forecast, from, to);
        for (region, bytes) in to.regions.iter().zip(&to.model.0) {
            same_bytes(&region.to_vec(), bytes);
        }
        connected = !forecast.fails;
        if connected {
            from.psn = (from.psn + forecast.packets) % (1 << 24);
            assert_eq!(from.qp.query().unwrap().sq_psn, Some(from.psn));
            assert_eq!(to.qp.query().unwrap().rq_psn, Some(from.psn));
        }
        for qp in [&from.qp, &to.qp] {
            assert_eq!(qp.state().unwrap(), if connected { QpState::Rts } else { QpState::Error });
            assert!(qp.send_cq().poll().unwrap().is_none(), "a completion too many");
        }
    }
    counters(&near.qp)
}

fn play_round(round: &Round, forecast: &Forecast, from: &mut End, to: &mut End) {
    let End { qp: from, pool, .. } = from;
    let mut requests = (0..).zip(&round.operations).peekable();
    let mut receives = requests.clone().filter(|(_, it)| it.kind.takes_receive()).peekable();
    let (mut sends_due, mut receives_due) = (forecast.sends.iter(), forecast.receives.iter());
    let (start, pd, mut naks) =
        (Instant::now(), from.pd().clone(), counters(from).rnr_naks_received);
    while sends_due.len() + receives_due.len() != 0 {
        assert!(
            start.elapsed() < PATIENCE,
            "{} sends and {} receives never completed",
            sends_due.len(),
            receives_due.len()
        );
        let mut allowed = usize::MAX;
        if round.late_receives && to.qp.state().unwrap() != QpState::Error {
            let before = std::mem::replace(&mut naks, counters(from).rnr_naks_received);
            allowed = usize::from(naks != before);
        }
        for _ in 0..allowed {
            let mut posted = |(id, it): &(u64, &Operation)| {
                let into = take_buffers(&mut to.pool, to.qp.pd(), &it.receive_pieces, &[]);
                for_want_of_room(to.qp.post_recv(*id, into))
                    .map(|data| take_back(&mut to.pool, data))
                    .is_none()
            };
            if receives.next_if(&mut posted).is_none() {
                break;
            }
        }

        let mut poster = if round.chained { Poster::Chain(from.chain()) } else { Poster::Qp(from) };
        let mut posted = |&(id, it): &(u64, &Operation)| {
            let (at, bytes) = (to.regions[it.memory as usize].remote(), pattern(it.seed, it.len));
            let comparand = forecast.comparands[id as usize];
            if it.pieces.is_empty() {
                return poster.post(request(it, &bytes[..], at, comparand).id(id)).is_none();
            }
            let data = take_buffers(pool, &pd, &it.pieces, &bytes);
            poster
                .post(request(it, data, at, comparand).id(id))
                .map(|data| take_back(pool, data))
                .is_none()
        };
        while requests.next_if(&mut posted).is_some() {}
        drop(poster);

        for (qp, pool, due) in
            [(&*from, &mut *pool, &mut sends_due), (&to.qp, &mut to.pool, &mut receives_due)]
        {
            while let Some(completion) = qp.send_cq().poll().unwrap() {
                assert_eq!(completion.qp(), qp.number());
                compare(completion, due.next().expect("a completion too many"), pool);
            }
        }
    }
}

enum Poster<'a> {
    Qp(&'a mut QueuePair),
    Chain(Chain<'a>),
}

impl Poster<'_> {
    fn post<D: Source>(&mut self, request: Request<D>) -> Option<D::Returned> {
        for_want_of_room(match self {
            Self::Qp(qp) => qp.post_send(request),
            Self::Chain(chain) => chain.post_send(request),
        })
    }
}

/// The data of a request that was refused, which only a full queue may do.
fn for_want_of_room<D>(outcome: Result<(), Refused<D>>) -> Option<D> {
    let Refused { error, data } = outcome.err()?;
    assert!(
        matches!(error, Error::SendQueueFull { .. } | Error::ReceiveQueueFull { .. }),
        "{error}"
    );
    Some(data)
}

fn request<D>(it: &Operation, data: D, region: RemoteAddress, comparand: u64) -> Request<D> {
    let at =
        RemoteAddress { key: Key(region.key.0 ^ u32::from(it.bad_key)), ..region.at(it.offset) };
    let request = match it.kind {
        Kind::Send { immediate: false } => Request::send(data),
        Kind::Send { immediate: true } => Request::send_with_immediate(data, it.seed as u32),
        Kind::Write { immediate: false } => Request::write(data, at),
        Kind::Write { immediate: true } => Request::write_with_immediate(data, at, it.seed as u32),
        Kind::Read => Request::read(data, at),
        Kind::CompareSwap { .. } => Request::compare_swap(data, at, comparand, it.seed),
        Kind::FetchAdd => Request::fetch_add(data, at, it.seed),
    };
    let request = if it.fenced { request.fenced() } else { request };
    if it.signalled { request } else { request.unsignalled() }
}

fn compare(mut found: Completion, expected: &Expected, pool: &mut Vec<Buffer>) {
    assert_eq!((found.id(), found.status()), (expected.id, expected.status), "{found:?}");
    if expected.status == Status::Success {
        assert_eq!(
            (found.opcode(), found.immediate(), found.byte_len()),
            (expected.opcode, expected.immediate, expected.byte_len)
        );
    }
    let lists = [found.take_unsignalled(), found.into_buffers()];
    for (buffers, bytes) in lists.into_iter().zip([&expected.unsignalled, &expected.bytes]) {
        same_bytes(&buffers.slices().collect::<Vec<_>>().concat(), bytes);
        take_back(pool, buffers);
    }
}
