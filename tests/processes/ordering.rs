//! What a program sees when it watches memory that a peer is changing.

use crate::peer::*;
use crate::support::*;
use bnxt_re::*;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::time::{Duration, Instant};

#[test]
fn the_last_word_of_a_write_lands_last_and_whole() {
    let stage = Stage::with_peer(|line| {
        let mut qp = line.connect(&open());
        let (remote, mut buffer) = (line.accept(&mut qp), room(&qp, 3 * FRAGMENT));
        while let Some((start, len, byte)) = line.listen() {
            buffer.set_len(len);
            buffer.fill(byte);
            buffer = run(&mut qp, Request::write(buffer, remote.at(start))).into_buffer().unwrap();
        }
    });
    for memory in Memory::ALL {
        let (mut peer, _qp) = stage.connected();
        let region = peer.offer(&stage.pd, memory, 3 * FRAGMENT);
        // In the last two, the word straddles the end of a whole fragment.
        let shapes = [
            (0, 8),
            (3, 61),
            (0, 4096),
            (0, 3 * FRAGMENT),
            (7, FRAGMENT + 1),
            (4, 2 * FRAGMENT + 4),
        ];
        for (start, len) in shapes {
            let (begun, last, mut seen) =
                (Instant::now(), region.word(start + len - 8), vec![0; len]);
            let goes_on = |&(round, _): &(u32, u8)| {
                round < 20 || begun.elapsed() < Duration::from_millis(100)
            };
            for (_, byte) in (0..).zip((1..=255).cycle()).take_while(goes_on) {
                last.store(0, SeqCst);
                peer.tell((start, len, byte));
                let word = (1_u32..).find_map(|spins| {
                    if spins % (1 << 16) == 0 {
                        assert!(begun.elapsed() < PATIENCE, "the WRITE never landed");
                        std::thread::yield_now();
                    }
                    Some(last.load(Acquire)).filter(|&word| word != 0)
                });
                // Read from the back, since reading from the front would only trail the copy.
                for (index, part) in seen.chunks_mut(512).enumerate().rev() {
                    region.read(start + 512 * index, part);
                }
                assert_eq!(word.unwrap().to_ne_bytes(), [byte; 8], "{memory:?}, {len} bytes");
                same_bytes(&seen, &vec![byte; len]);
            }
        }
        peer.finish();
    }
}

#[test]
fn atomics_from_two_peers_and_the_owner_lose_no_update() {
    const EACH: u64 = 20_000;
    let stage = Stage::with_peer(|line| {
        let mut qp = line.connect(&open());
        let remote = line.accept(&mut qp);
        let (mut free, mut last) = (qp.pd().buffers(50, 8).unwrap(), None);
        for _ in 0..EACH / 50 {
            free.drain(..)
                .for_each(|into| qp.post_send(Request::fetch_add(into, remote, 1)).unwrap());
            for completion in [(); 50].map(|()| done(qp.send_cq())) {
                assert!(std::mem::replace(&mut last, completion.fetched()) < last);
                free.extend(completion.into_buffers());
            }
        }
    });
    for memory in Memory::ALL {
        let region = memory.region(&stage.pd, 8, Access::REMOTE);
        let mut peers = [(); 2].map(|()| stage.connected());
        peers.iter_mut().for_each(|(peer, _)| peer.tell((memory, region.remote())));
        // The owner counts in the upper half.
        let (start, mut own) = (Instant::now(), 0);
        while region.word(0).fetch_add(1 << 32, SeqCst) as u32 != 2 * EACH as u32 {
            own += 1;
            if own % 1024 == 0 {
                assert!(start.elapsed() < PATIENCE, "some of the peers' updates are missing");
                std::thread::yield_now();
            }
        }
        peers.into_iter().for_each(|(peer, _qp)| peer.finish());
        assert_eq!(region.word(0).load(SeqCst), (own + 1) << 32 | (2 * EACH));
    }
}
