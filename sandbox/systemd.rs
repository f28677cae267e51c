//! With user-defined networks, ovnkube-node does not start unless it can subscribe to systemd. This
//! stands in for that on its private D-Bus socket, and gives every call an empty reply.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};

fn main() -> io::Result<()> {
    std::fs::create_dir_all("/run/systemd")?;
    for stream in UnixListener::bind("/run/systemd/private")?.incoming().flatten() {
        std::thread::spawn(move || serve(&stream));
    }
    Ok(())
}

fn serve(mut stream: &UnixStream) -> io::Result<()> {
    let mut input = BufReader::new(stream);
    for line in input.by_ref().lines() {
        let answer = match line?.trim_matches(['\0', '\r']) {
            "BEGIN" => break,
            "AUTH" => "REJECTED EXTERNAL",
            "NEGOTIATE_UNIX_FD" => "ERROR",
            _ => "OK 00000000000000000000000000000001",
        };
        write!(stream, "{answer}\r\n")?;
    }
    loop {
        let mut header = [[0; 4]; 4];
        input.read_exact(header.as_flattened_mut())?;
        let [_, body, serial, fields] = header;
        let rest = u32::from_le_bytes(fields).next_multiple_of(8) + u32::from_le_bytes(body);
        io::copy(&mut input.by_ref().take(rest.into()), &mut io::sink())?;
        // A little-endian method return with no body, whose one field names the call.
        let reply =
            [*b"l\x02\x01\x01", [0; 4], serial, 8_u32.to_le_bytes(), *b"\x05\x01u\0", serial];
        stream.write_all(reply.as_flattened())?;
    }
}
