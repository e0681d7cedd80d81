//! The timed loops. Each posts one request per call, and checks what arrives.
//!
//! The message's size is a run-time value, so no size gets code of its own.

use super::case::Operation;
use super::payload::{self, SMALL};
use super::queues::{DEPTH, Mode, Queues};
use anyhow::{Context, Result, anyhow};
use bnxt_re::{Buffer, Completion, CompletionQueue, RemoteAddress, Request};
use std::ops::Range;
use std::sync::atomic::Ordering::Acquire;

/// One inline request in this many asks for a completion.
const SIGNAL_EVERY: u64 = 32;
const MAX_SIGNALLED: usize = DEPTH as usize / SIGNAL_EVERY as usize;

#[inline(always)]
fn next(cq: &CompletionQueue) -> Result<Completion> {
    loop {
        if let Some(completion) = cq.poll()? {
            return Ok(completion.ok()?);
        }
    }
}

#[inline(always)]
fn buffer_of(completion: Completion) -> Result<Buffer> {
    completion.into_buffer().context("a completion came without its buffer")
}

#[inline(always)]
fn check(is_right: bool, number: u64) -> Result<()> {
    #[cold]
    fn wrong(number: u64) -> anyhow::Error {
        anyhow!("message {number} has the wrong data")
    }
    if is_right { Ok(()) } else { Err(wrong(number)) }
}

impl Queues {
    /// Runs this process's side of these messages. The target of a one-sided stream does nothing.
    pub fn exchange(&mut self, numbers: Range<u64>) -> Result<()> {
        let (at, first, size) = (self.remote(), self.batch.start, self.case.size);
        match (self.case.operation, self.mode, self.is_initiator) {
            (Operation::Send, Mode::Latency, _) => self.send_ping_pong(numbers),
            (Operation::Write, Mode::Latency, _) => self.write_ping_pong(numbers),
            (Operation::Send, Mode::Rate, true) => {
                self.stream(numbers, |queues, number| queues.transmit(number, None))
            }
            (Operation::Send, Mode::Rate, false) => {
                self.stream(numbers, |queues, number| queues.accept(next(&queues.recv_cq)?, number))
            }
            (_, _, false) => Ok(()),
            (Operation::Write, ..) => {
                let stride = if size <= SMALL { size } else { 0 };
                self.stream(numbers, |queues, number| {
                    queues.transmit(number, Some(at.at((number - first) as usize * stride)))
                })
            }
            (Operation::Read, ..) if size <= SMALL => self.read_or_atomic(
                numbers,
                |into, number| Request::read(into, at.at((number - first) as usize * size)),
                |done, number| done.data() == &payload::small(number).as_flattened()[..size],
            ),
            (Operation::Read, ..) => {
                let stamp = self.batch.end - 1;
                let read = |mut into: Buffer, _| {
                    payload::stamp(&mut into, 0);
                    Request::read(into, at)
                };
                self.read_or_atomic(numbers, read, |done, _| {
                    payload::has_stamps(done.data(), stamp)
                })
            }
            (Operation::Cas, ..) => self.read_or_atomic(
                numbers,
                |into, number| Request::compare_swap(into, at, number - 1, number),
                |done, number| done.fetched() == Some(number - 1),
            ),
            (Operation::Faa, ..) => self.read_or_atomic(
                numbers,
                |into, _| Request::fetch_add(into, at, 1),
                |done, number| done.fetched() == Some(number - 1),
            ),
        }
    }

    /// Waits until every request has completed.
    pub fn drain(&mut self) -> Result<()> {
        for _ in 0..std::mem::take(&mut self.pending) {
            self.spare.extend(next(&self.send_cq)?.into_buffer());
        }
        Ok(())
    }

    /// Posts a WRITE if there is a remote address, or else a SEND.
    #[inline(always)]
    fn transmit(&mut self, number: u64, to: Option<RemoteAddress>) -> Result<()> {
        #[inline(always)]
        fn request<D>(data: D, to: Option<RemoteAddress>) -> Request<D> {
            match to {
                Some(to) => Request::write(data, to),
                None => Request::send(data),
            }
        }
        let size = self.case.size;
        if size > SMALL {
            let mut buffer = match self.spare.pop() {
                Some(buffer) => buffer,
                None => {
                    self.pending -= 1;
                    buffer_of(next(&self.send_cq)?)?
                }
            };
            payload::stamp(&mut buffer, number);
            self.pending += 1;
            return Ok(self.qp.post_send(request(buffer, to))?);
        }
        let message = payload::small(number);
        let request = request(&message.as_flattened()[..size], to);
        if !number.is_multiple_of(SIGNAL_EVERY) && number + 1 != self.batch.end {
            return Ok(self.qp.post_send(request.unsignalled())?);
        }
        self.qp.post_send(request)?;
        if self.pending + 1 == MAX_SIGNALLED {
            return next(&self.send_cq).map(drop);
        }
        self.pending += 1;
        Ok(())
    }

    /// Checks a received SEND, and posts its buffer again.
    #[inline(always)]
    fn accept(&mut self, received: Completion, number: u64) -> Result<()> {
        let (size, data) = (self.case.size, received.data());
        if size <= SMALL {
            check(data == &payload::small(number).as_flattened()[..size], number)?;
        } else {
            check(data.len() == size && payload::has_stamps(data, number), number)?;
            if number + 1 == self.batch.end {
                self.last_received = received.into_buffer();
                return Ok(());
            }
        }
        Ok(self.qp.post_recv(0, buffer_of(received)?)?)
    }

    #[inline(never)]
    fn stream(
        &mut self,
        numbers: Range<u64>,
        step: impl Fn(&mut Self, u64) -> Result<()>,
    ) -> Result<()> {
        for number in numbers {
            step(self, number)?;
        }
        self.drain()
    }

    #[inline(never)]
    fn send_ping_pong(&mut self, numbers: Range<u64>) -> Result<()> {
        for number in numbers {
            if self.is_initiator {
                self.transmit(number, None)?;
                self.accept(next(&self.recv_cq)?, number)?;
            } else {
                let received = next(&self.recv_cq)?;
                self.transmit(number, None)?;
                self.accept(received, number)?;
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn write_ping_pong(&mut self, numbers: Range<u64>) -> Result<()> {
        let to = Some(self.remote());
        for number in numbers {
            if self.is_initiator {
                self.transmit(number, to)?;
                self.await_write(number)?;
            } else {
                self.await_write(number)?;
                self.transmit(number, to)?;
            }
        }
        Ok(())
    }

    /// Spins on a WRITE's last word, and checks the message. It polls meanwhile, so that the
    /// device runs in this thread.
    #[inline(always)]
    fn await_write(&self, number: u64) -> Result<()> {
        let (size, region, offset) = (self.case.size, self.region(), self.offset());
        let message = payload::small(number);
        // A large message starts and ends with its stamp, which is the same as a small one's.
        let known = &message.as_flattened()[..if size <= SMALL { size } else { 8 }];
        let (mut last_word, tail) = ([0; 8], known.len().min(8));
        last_word[8 - tail..].copy_from_slice(&known[known.len() - tail..]);
        let word = region.word(offset + size - 8);
        while word.load(Acquire) != u64::from_ne_bytes(last_word) {
            check(self.recv_cq.poll()?.is_none(), number)?;
        }
        if size > 8 {
            let got = &mut [0; SMALL][..known.len()];
            region.read(offset, got);
            check(got == known, number)?;
        }
        Ok(())
    }

    /// Runs READs or atomics, each with a completion.
    #[inline(never)]
    fn read_or_atomic(
        &mut self,
        numbers: Range<u64>,
        request: impl Fn(Buffer, u64) -> Request<Buffer>,
        is_right: impl Fn(&Completion, u64) -> bool,
    ) -> Result<()> {
        let window = if self.mode == Mode::Rate { self.spare.len() } else { 1 };
        let mut unposted = numbers.clone();
        for number in unposted.by_ref().take(window) {
            let buffer = self.spare.pop().context("no buffer is free")?;
            self.qp.post_send(request(buffer, number))?;
        }
        for number in numbers {
            let done = next(&self.send_cq)?;
            check(is_right(&done, number), number)?;
            let buffer = buffer_of(done)?;
            match unposted.next() {
                Some(number) => self.qp.post_send(request(buffer, number))?,
                None => self.spare.push(buffer),
            }
        }
        Ok(())
    }
}
