//! The sandbox's server and client. A server answers on port 8080, or on PORT, with its own name and the
//! address that it saw.
//!
//! ```text
//! peer serve NAME
//! peer ask KIND TARGET COUNT [SOURCE]   one line for each attempt
//! peer flows TARGET FIRST_PORT COUNT    one connection from each of these ports
//! peer batch SECONDS TIMEOUT            asks each `KIND TARGET` of stdin, spread over this time
//! peer stream TARGET...                 new connections, one to each every PACE_MS, until stdin closes
//! peer time TARGET...                   one connection to each in turn, with the milliseconds that it took to open
//! peer hold TARGET...                   one connection to each, used when stdin closes; see `hold`
//! peer deaf PATH                        a Unix socket that accepts nobody
//! peer arp INTERFACE ADDRESS...         the nodes that answer ARP or NDP for each, ten times a second, until stdin closes
//! ```
//!
//! A kind is `tcp`, `udp` or `sctp`. As in `udp:4000:0`, it may go on with the bytes of padding in
//! the request and in the reply.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::str::FromStr;
use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, bail};
use etherparse::{EtherType, PacketBuilder};
use itertools::Itertools;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn6, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use socket2::{Domain, Protocol, Socket, Type};

const DEFAULT_PORT: u16 = 8080;
const ARP: u16 = EtherType::ARP.0;
const TIMEOUT: Duration = Duration::from_secs(2);
/// A held connection may have to wait out a few retransmissions.
const HELD_TIMEOUT: Duration = Duration::from_secs(8);
/// The time between the connections of a stream.
const STREAM_PACE: Duration = Duration::from_millis(20);
/// What ends a request, as it does in HTTP, so that curl is a client too.
const END: &str = "\r\n\r\n";

#[derive(Clone, Copy)]
struct Kind {
    protocol: Protocol,
    request_padding: usize,
    reply_padding: usize,
}

const TCP: Kind = Kind { protocol: Protocol::TCP, request_padding: 0, reply_padding: 0 };

impl FromStr for Kind {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let mut parts = text.split(':');
        let protocol = match parts.next() {
            Some("tcp") => Protocol::TCP,
            Some("udp") => Protocol::UDP,
            Some("sctp") => Protocol::SCTP,
            _ => bail!("{text} is not tcp, udp or sctp"),
        };
        let mut size = || parts.next().map_or(Ok(0), str::parse);
        Ok(Self { protocol, request_padding: size()?, reply_padding: size()? })
    }
}

fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", name] => serve(name)?,
        ["ask", kind, target, count, ref source @ ..] => {
            let source = source.first().map(|source| source.parse()).transpose()?;
            for _ in 0..count.parse()? {
                println!("{}", ask(kind.parse()?, target.parse()?, source, TIMEOUT));
            }
        }
        ["flows", target, first_port, count] => {
            let target: SocketAddr = target.parse()?;
            let own = source_towards(target)?.ip();
            for port in (first_port.parse::<u16>()?..).take(count.parse()?) {
                println!("{}", ask(TCP, target, Some(SocketAddr::new(own, port)), TIMEOUT));
            }
        }
        ["batch", time, timeout] => {
            let seconds = |text: &str| text.parse().map(Duration::from_secs_f32);
            batch(seconds(time)?, seconds(timeout)?)?;
        }
        ["stream", ref targets @ ..] => {
            stream(&targets.iter().map(|target| target.parse()).collect::<Result<Vec<_>, _>>()?);
        }
        ["time", ref targets @ ..] => {
            for target in targets {
                let start = Instant::now();
                let socket = open(TCP, target.parse()?, None, TIMEOUT);
                let milliseconds = start.elapsed().as_secs_f64() * 1e3;
                println!(
                    "{milliseconds:.2} {}",
                    outcome(socket.and_then(|socket| exchange(TCP, socket)))
                );
            }
        }
        ["deaf", path] => {
            let _listener = UnixListener::bind(path)?;
            loop {
                thread::park();
            }
        }
        ["hold", ref targets @ ..] => hold(targets)?,
        ["arp", interface, ref addresses @ ..] => {
            resolve(
                interface,
                &addresses.iter().map(|address| address.parse()).collect::<Result<Vec<_>, _>>()?,
            )?;
        }
        _ => bail!("usage: peer serve|ask|flows|batch|stream|time|hold|deaf|arp …"),
    }
    Ok(())
}

/// With PACE_MS, each connection sends a byte that often while it is held. REPLY_BYTES pads the reply, and
/// TIMEOUT_MS is for opening each. With FIRST_PORT, the connections come from that port and the following ones.
fn hold(targets: &[&str]) -> anyhow::Result<()> {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<usize>()).transpose();
    let kind = Kind { reply_padding: number("REPLY_BYTES")?.unwrap_or(0), ..TCP };
    let timeout = time_setting("TIMEOUT_MS").unwrap_or(TIMEOUT);
    let first_port = number("FIRST_PORT")?;
    let mut sockets = Vec::new();
    for (place, target) in targets.iter().enumerate() {
        let target = target.parse()?;
        let mut source = None;
        if let Some(first) = first_port {
            source =
                Some(SocketAddr::new(source_towards(target)?.ip(), (first + place).try_into()?));
        }
        sockets.push(open(kind, target, source, timeout)?);
    }
    println!("open");
    let input = thread::spawn(wait_for_stdin);
    if let Some(pace) = time_setting("PACE_MS") {
        while !input.is_finished() {
            // A connection that fails here fails its exchange too.
            sockets.iter_mut().for_each(|socket| drop(socket.write_all(b" ")));
            thread::sleep(pace);
        }
    }
    input.join().ok();
    for socket in sockets {
        socket.set_read_timeout(Some(HELD_TIMEOUT))?;
        println!("{}", outcome(exchange(kind, socket)));
    }
    Ok(())
}

/// Reads an environment variable that holds milliseconds.
fn time_setting(name: &str) -> Option<Duration> {
    let text = std::env::var(name).ok()?;
    Some(Duration::from_millis(text.parse().expect(name)))
}

fn wait_for_stdin() {
    io::stdin().read_to_end(&mut Vec::new()).ok();
}

/// With STAMP, a line starts with the time at which its round did, in milliseconds since 1970.
fn stamp() -> Option<String> {
    std::env::var_os("STAMP")
        .map(|_| UNIX_EPOCH.elapsed().unwrap_or_default().as_millis().to_string())
}

/// Prints one line for each round, with commas between the addresses.
fn resolve(interface: &str, addresses: &[IpAddr]) -> anyhow::Result<()> {
    let links = nix::ifaddrs::getifaddrs()?.filter(|link| link.interface_name == interface);
    let link = links.filter_map(|link| link.address?.as_link_addr().copied()).next();
    let link = link.context("there is no such interface")?;
    let mut sockets = Vec::new();
    for ether_type in [ARP, EtherType::IPV6.0] {
        let socket = Socket::new(
            Domain::PACKET,
            Type::RAW.nonblocking(),
            Some(i32::from(ether_type.to_be()).into()),
        )?;
        nix::sys::socket::bind(socket.as_raw_fd(), &link)?;
        sockets.push(socket);
    }
    let (input, mut frame) = (thread::spawn(wait_for_stdin), [0; 96]);
    loop {
        let start = stamp();
        for &address in addresses {
            sockets[usize::from(address.is_ipv6())]
                .write_all(&request(link.addr().unwrap_or_default(), address)?)?;
        }
        thread::sleep(Duration::from_millis(100));
        let mut answers = BTreeSet::new();
        for socket in &mut sockets {
            while socket.read(&mut frame).is_ok() {
                answers.extend(answer_in(&frame));
            }
        }
        let nodes = |&address| {
            answers.iter().filter(|answer| answer.0 == address).map(|answer| &answer.1).join(" ")
        };
        println!("{}", start.into_iter().chain(addresses.iter().map(nodes)).join(","));
        if input.is_finished() {
            return Ok(());
        }
    }
}

/// A request comes from no host's address, so that the answers change no neighbour cache.
fn request(own: [u8; 6], address: IpAddr) -> anyhow::Result<Vec<u8>> {
    let address = match address {
        IpAddr::V4(address) => {
            let head = [0, 1, 8, 0, 6, 4, 0, 1];
            return Ok([
                &[0xff; 6][..],
                &own,
                &ARP.to_be_bytes(),
                &head,
                &own,
                &[0; 10],
                &address.octets(),
            ]
            .concat());
        }
        IpAddr::V6(address) => address.octets(),
    };
    let [.., a, b, c] = address;
    let (nobody, mut frame) = (Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0xbad), Vec::new());
    PacketBuilder::ethernet2(own, [0x33, 0x33, 0xff, a, b, c])
        .ipv6(nobody.octets(), [0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, a, b, c], 255)
        .icmpv6_raw(135, 0, [0; 4])
        .write(&mut frame, &[&address[..], &[1, 1], &own].concat())?;
    Ok(frame)
}

/// The address of an ARP reply or a solicited advertisement, and the node whose MAC it names.
fn answer_in(frame: &[u8; 96]) -> Option<(IpAddr, String)> {
    let (address, mac) = if frame[12..14] == ARP.to_be_bytes() && frame[21] == 2 {
        (IpAddr::from(*frame[28..].first_chunk::<4>()?), &frame[22..28])
    } else if (frame[20], frame[54], frame[58] & 0x40) == (58, 136, 0x40) {
        (IpAddr::from(*frame[62..].first_chunk::<16>()?), &frame[80..86])
    } else {
        return None;
    };
    // The last digit of a node's MAC is its number.
    let name =
        if mac[..5] == [2, 0, 0, 0, 0] { format!("n{}", mac[5] & 0xf) } else { "stranger".into() };
    Some((address, name))
}

/// Prints the answers of each round on one line, with commas between. TIMEOUT_MS is for each
/// connection, and SOURCES has an address of each family to connect from.
fn stream(targets: &[SocketAddr]) {
    let input = thread::spawn(wait_for_stdin);
    let pace = time_setting("PACE_MS").unwrap_or(STREAM_PACE);
    let timeout = time_setting("TIMEOUT_MS").unwrap_or(TIMEOUT);
    let sources = std::env::var("SOURCES").unwrap_or_default();
    let sources: Vec<IpAddr> =
        sources.split_whitespace().map(|source| source.parse().expect("SOURCES")).collect();
    thread::scope(|scope| {
        while !input.is_finished() {
            let stamp = stamp();
            let start = |&target: &SocketAddr| {
                let source = sources
                    .iter()
                    .find(|source| source.is_ipv4() == target.is_ipv4())
                    .map(|&source| (source, 0).into());
                scope.spawn(move || ask(TCP, target, source, timeout))
            };
            let round: Vec<_> = targets.iter().map(start).collect();
            scope.spawn(|| {
                let answers = round.into_iter().flat_map(|asking| asking.join());
                let answers: Vec<_> = stamp.into_iter().chain(answers).collect();
                println!("{}", answers.join(","));
            });
            thread::sleep(pace);
        }
    });
}

/// Prints the answers in the order of the questions.
fn batch(time: Duration, timeout: Duration) -> anyhow::Result<()> {
    let input = io::read_to_string(io::stdin())?;
    let (mut asking, pace) = (Vec::new(), time / input.lines().count().max(1) as u32);
    for line in input.lines() {
        let (kind, target) = line.split_once(' ').context("expected KIND TARGET")?;
        let (kind, target) = (kind.parse()?, target.parse()?);
        asking.push(thread::spawn(move || ask(kind, target, None, timeout)));
        thread::sleep(pace);
    }
    asking.into_iter().flat_map(thread::JoinHandle::join).for_each(|answer| println!("{answer}"));
    Ok(())
}

fn ask(kind: Kind, target: SocketAddr, source: Option<SocketAddr>, timeout: Duration) -> String {
    outcome(open(kind, target, source, timeout).and_then(|socket| exchange(kind, socket)))
}

fn outcome(answer: io::Result<String>) -> String {
    answer.unwrap_or_else(|error| match error.kind() {
        ErrorKind::TimedOut | ErrorKind::WouldBlock => "timeout".into(),
        ErrorKind::ConnectionRefused => "refused".into(),
        _ => format!("failed: {error}"),
    })
}

fn open(
    kind: Kind,
    target: SocketAddr,
    source: Option<SocketAddr>,
    timeout: Duration,
) -> io::Result<Socket> {
    let style = if kind.protocol == Protocol::UDP { Type::DGRAM } else { Type::STREAM };
    let socket = Socket::new(Domain::for_address(target), style, Some(kind.protocol))?;
    // An SCTP socket that is not bound would offer its peer every address of its host.
    let source = match source {
        None if kind.protocol == Protocol::SCTP => Some(source_towards(target)?),
        given => given,
    };
    source.map(|source| socket.bind(&source.into())).transpose()?;
    // A reset leaves nothing in TIME_WAIT for a later connection from the same port to meet.
    socket.set_linger(Some(Duration::ZERO))?;
    socket.connect_timeout(&target.into(), timeout)?;
    socket.set_read_timeout(Some(timeout))?;
    socket.set_write_timeout(Some(timeout))?;
    Ok(socket)
}

fn source_towards(target: SocketAddr) -> io::Result<SocketAddr> {
    let socket = UdpSocket::from(Socket::new(Domain::for_address(target), Type::DGRAM, None)?);
    socket.connect(target)?;
    Ok(SocketAddr::new(socket.local_addr()?.ip(), 0))
}

fn exchange(kind: Kind, mut socket: Socket) -> io::Result<String> {
    let Kind { request_padding, reply_padding, .. } = kind;
    let request = format!("{reply_padding}{}{END}", " ".repeat(request_padding));
    match socket.write_all(request.as_bytes()) {
        // The host's own firewall has stopped it. The next read tells a refusal from a drop.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
        written => written?,
    }
    let reply =
        read_until(&mut socket, |reply| reply.len() > reply_padding && reply.ends_with('\n'))?;
    Ok(reply.lines().last().unwrap_or_default().trim().into())
}

fn read_until(socket: &mut impl Read, is_whole: impl Fn(&str) -> bool) -> io::Result<String> {
    let (mut text, mut chunk) = (String::new(), [0; 1 << 16]);
    while !is_whole(&text) {
        match socket.read(&mut chunk)? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            size => text += &String::from_utf8_lossy(&chunk[..size]),
        }
    }
    Ok(text)
}

fn reply(name: &str, request: &str, client: SocketAddr) -> String {
    let padding = " ".repeat(request.trim().parse().unwrap_or(0));
    format!("HTTP/1.0 200 OK{END}{padding}{name} {}\n", client.ip().to_canonical())
}

fn serve(name: &str) -> anyhow::Result<()> {
    let port = std::env::var("PORT").map_or(Ok(DEFAULT_PORT), |port| port.parse())?;
    let listen = SocketAddrV6::new(Ipv6Addr::UNSPECIFIED, port, 0, 0);
    let udp = UdpSocket::bind(listen)?;
    setsockopt(&udp, sockopt::Ipv6RecvPacketInfo, &true)?;
    thread::scope(|scope| {
        scope.spawn(|| {
            loop {
                answer_datagram(name, &udp).ok();
            }
        });
        // Only a guest's kernel has SCTP. A socket for all addresses would offer them all to its
        // peers, which NAT does not survive.
        for address in nix::ifaddrs::getifaddrs()?.filter_map(|link| link.address) {
            let v4 = address.as_sockaddr_in().map(|socket| IpAddr::from(socket.ip()));
            let own = v4.or(address.as_sockaddr_in6().map(|socket| socket.ip().into()));
            own.map(|own| {
                scope.spawn(move || serve_streams(name, Protocol::SCTP, (own, port).into()))
            });
        }
        Ok(serve_streams(name, Protocol::TCP, listen.into())?)
    })
}

fn serve_streams(name: &str, protocol: Protocol, address: SocketAddr) -> io::Result<()> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, Some(protocol))?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    let listener = TcpListener::from(socket);
    let answer = |mut stream: TcpStream, client| {
        let request = read_until(&mut stream, |request| request.ends_with(END))?;
        stream.write_all(reply(name, &request, client).as_bytes())
    };
    thread::scope(|scope| {
        for (stream, client) in std::iter::repeat_with(|| listener.accept()).flatten() {
            scope.spawn(move || answer(stream, client));
        }
    });
    Ok(())
}

/// A node has many addresses, and must answer from the one that was asked.
fn answer_datagram(name: &str, socket: &UdpSocket) -> anyhow::Result<()> {
    let (mut request, mut control) = (vec![0; 1 << 16], nix::cmsg_space!(nix::libc::in6_pktinfo));
    let (socket, flags) = (socket.as_raw_fd(), MsgFlags::empty());
    let mut buffers = [IoSliceMut::new(&mut request)];
    let heard = recvmsg::<SockaddrIn6>(socket, &mut buffers, Some(&mut control), flags)?;
    let (Some(ControlMessageOwned::Ipv6PacketInfo(mut asked)), Some(client), size) =
        (heard.cmsgs()?.next(), heard.address, heard.bytes)
    else {
        bail!("a datagram came without its addresses");
    };
    asked.ipi6_ifindex = 0;
    let reply = reply(name, str::from_utf8(&request[..size])?, SocketAddrV6::from(client).into());
    let source = [ControlMessage::Ipv6PacketInfo(&asked)];
    sendmsg(socket, &[IoSlice::new(reply.as_bytes())], &source, flags, Some(&client))?;
    Ok(())
}
