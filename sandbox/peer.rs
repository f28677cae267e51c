//! The sandbox's server and client. A server answers on TCP and UDP port 8080 with its own name
//! and the address that it saw.
//!
//! ```text
//! peer serve NAME
//! peer ask tcp|udp|big TARGET COUNT [SOURCE]          one line for each attempt
//! peer stream TARGET                                  new connections until stdin closes
//! peer hold TARGET                                    one connection, used when stdin closes
//! ```

use std::io::{self, Read, Write};
use std::net::{Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

const PORT: u16 = 8080;
const PATIENCE: Duration = Duration::from_secs(2);
/// The time between the connections of a stream.
const STREAM_PACE: Duration = Duration::from_millis(20);
const BIG: usize = 1 << 20;

fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", name] => serve(name)?,
        ["ask", kind, target, count, ref source @ ..] => {
            let source = source.first().map(|source| source.parse()).transpose()?;
            for _ in 0..count.parse()? {
                report(ask(kind, target.parse()?, source));
            }
        }
        ["stream", target] => {
            let (target, input) = (target.parse()?, thread::spawn(wait_for_stdin));
            thread::scope(|scope| {
                while !input.is_finished() {
                    scope.spawn(move || report(ask("tcp", target, None)));
                    thread::sleep(STREAM_PACE);
                }
            });
        }
        ["hold", target] => {
            let stream = open(Type::STREAM, target.parse()?, None)?;
            println!("open");
            wait_for_stdin();
            report(converse(stream.into(), 0));
        }
        _ => anyhow::bail!("usage: peer serve|ask|stream|hold …"),
    }
    Ok(())
}

fn wait_for_stdin() {
    io::stdin().read_to_end(&mut Vec::new()).ok();
}

fn report(answer: io::Result<String>) {
    match answer {
        Ok(answer) => println!("{answer}"),
        Err(error)
            if matches!(error.kind(), io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock) =>
        {
            println!("timeout")
        }
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => println!("refused"),
        Err(error) => println!("failed: {error}"),
    }
}

fn open(kind: Type, target: SocketAddr, source: Option<SocketAddr>) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(target), kind, None)?;
    source.map(|source| socket.bind(&source.into())).transpose()?;
    socket.connect_timeout(&target.into(), PATIENCE)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    Ok(socket)
}

fn ask(kind: &str, target: SocketAddr, source: Option<SocketAddr>) -> io::Result<String> {
    if kind != "udp" {
        return converse(
            open(Type::STREAM, target, source)?.into(),
            if kind == "big" { BIG } else { 0 },
        );
    }
    let (socket, mut answer) = (UdpSocket::from(open(Type::DGRAM, target, source)?), [0; 100]);
    socket.send(b"?")?;
    let size = socket.recv(&mut answer)?;
    Ok(String::from_utf8_lossy(&answer[..size]).into())
}

/// Sends `padding` bytes each way beside the question and the answer.
fn converse(mut stream: TcpStream, padding: usize) -> io::Result<String> {
    stream.write_all(&[vec![0; padding], b"\r\n\r\n".into()].concat())?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply)?;
    let answer = reply
        .lines()
        .last()
        .filter(|_| reply.len() > padding)
        .ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(answer.trim_start_matches('\0').into())
}

fn serve(name: &str) -> io::Result<()> {
    let (tcp, udp) = (
        TcpListener::bind((Ipv6Addr::UNSPECIFIED, PORT))?,
        UdpSocket::bind((Ipv6Addr::UNSPECIFIED, PORT))?,
    );
    let who = |client: SocketAddr| format!("{name} {}", client.ip().to_canonical());
    let answer = |mut stream: TcpStream, client| {
        let (mut request, mut chunk) = (Vec::new(), [0; 1 << 16]);
        while !request.ends_with(b"\r\n\r\n") {
            match stream.read(&mut chunk)? {
                0 => return Ok(()),
                size => request.extend(&chunk[..size]),
            }
        }
        request.retain(|&byte| byte == 0);
        stream.write_all(
            &[b"HTTP/1.0 200 OK\r\n\r\n", &request[..], who(client).as_bytes(), b"\n"].concat(),
        )
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            while let Ok((_, client)) = udp.recv_from(&mut [0; 1]) {
                udp.send_to(who(client).as_bytes(), client).ok();
            }
        });
        loop {
            let (stream, client) = tcp.accept()?;
            scope.spawn(move || answer(stream, client));
        }
    })
}
