//! `echo.c` on tokio: a server and its client processes, on awaited CQs or on TCP.

use anyhow::{Result, ensure};
use bnxt_re::{
    AsyncCompletionQueue, Buffer, CompletionOpcode, Device, ProtectionDomain, QueuePair, Request,
};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::Command;
use std::time::Instant;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const BYTES: usize = 200;

enum Connection {
    Tcp(tokio::net::TcpStream),
    Verbs { qp: Box<QueuePair>, cq: AsyncCompletionQueue, spare: Vec<Buffer> },
}

impl Connection {
    /// Connects a QP to the one at the socket's other end.
    fn verbs(mut socket: &TcpStream, pd: &ProtectionDomain) -> Result<Self> {
        let (mut qp, mut line) = (Box::new(pd.qp().rc()?), String::new());
        socket.write_all(format!("{}\n", qp.endpoint()).as_bytes())?;
        BufReader::with_capacity(1, socket).read_line(&mut line)?;
        qp.connect(line.parse()?)?;
        let mut spare = pd.buffers(4, BYTES)?;
        spare.drain(..2).try_for_each(|buffer| qp.post_recv(0, buffer))?;
        let cq = AsyncCompletionQueue::new(qp.recv_cq())?;
        Ok(Self::Verbs { qp, cq, spare })
    }

    fn tcp(socket: TcpStream) -> Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        Ok(Self::Tcp(tokio::net::TcpStream::from_std(socket)?))
    }

    async fn send(&mut self, message: &[u8; BYTES]) -> Result<()> {
        match self {
            Self::Tcp(socket) => socket.write_all(message).await?,
            Self::Verbs { qp, spare, .. } => {
                let mut buffer = spare.pop().expect("a send completes before its reply");
                buffer.copy_from_slice(message);
                qp.post_send(Request::send(buffer))?;
            }
        }
        Ok(())
    }

    async fn receive(&mut self, message: &mut [u8; BYTES]) -> Result<()> {
        match self {
            Self::Tcp(socket) => _ = socket.read_exact(message).await?,
            Self::Verbs { qp, cq, spare } => loop {
                let done = cq.next().await?.ok()?;
                if done.opcode() == CompletionOpcode::Receive {
                    message.copy_from_slice(done.data());
                    break done.into_buffer().into_iter().try_for_each(|it| qp.post_recv(0, it))?;
                }
                spare.extend(done.into_buffer());
            },
        }
        Ok(())
    }
}

/// Takes the arguments of `echo.c`, and prints the replies a second. With a port, it is a client.
#[tokio::main(flavor = "current_thread")]
pub async fn run(arguments: &[String]) -> Result<()> {
    let (clients, rounds) = (arguments[1].parse::<u32>()?, arguments[2].parse::<u32>()?);
    let pd = (arguments[0] == "verbs").then(|| Device::open()?.alloc_pd()).transpose()?;
    let mut message = [0; BYTES];
    if let Some(port) = arguments.get(3) {
        let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port.parse()?))?;
        let verbs = pd.as_ref().map(|pd| Connection::verbs(&socket, pd)).transpose()?;
        socket.read_exact(&mut [0])?;
        let mut connection = verbs.map_or_else(|| Connection::tcp(socket), Ok)?;
        for number in 0..rounds {
            message[..4].copy_from_slice(&number.to_ne_bytes());
            connection.send(&message).await?;
            message[..4].fill(u8::MAX);
            connection.receive(&mut message).await?;
            ensure!(message[..4] == number.to_ne_bytes(), "the reply is wrong");
        }
        return Ok(());
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("--echo").args(arguments).arg(listener.local_addr()?.port().to_string());
    let mut peers = Vec::new();
    for _ in 0..clients {
        let (child, socket) = (command.spawn()?, listener.accept()?.0);
        let verbs = pd.as_ref().map(|pd| Connection::verbs(&socket, pd)).transpose()?;
        peers.push((child, verbs, socket));
    }
    let (start, mut tasks) = (Instant::now(), Vec::new());
    for (child, verbs, mut socket) in peers {
        socket.write_all(&[0])?;
        let mut connection = verbs.map_or_else(|| Connection::tcp(socket), Ok)?;
        let serve = async move {
            for _ in 0..rounds {
                connection.receive(&mut message).await?;
                connection.send(&message).await?;
            }
            anyhow::Ok(connection)
        };
        tasks.push((child, tokio::spawn(serve)));
    }
    let mut finished = Vec::new();
    for (child, task) in tasks {
        finished.push((child, task.await??));
    }
    for (child, _) in &mut finished {
        ensure!(child.wait()?.success(), "a client failed");
    }
    println!("{}", f64::from(clients * rounds) / start.elapsed().as_secs_f64());
    Ok(())
}
