//! A TCP relay that causes the faults which a real server cannot be told to.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use super::{loopback, until};

const TLS_APPLICATION_DATA: u8 = 23;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    /// Holds back the request that has these words, until released.
    HoldRequest(&'static str),
    /// Holds back what the server says after the request that has these words, until released.
    HoldReply(&'static str),
    /// Passes on the request that has these words, and hangs up when the server answers.
    LoseReply(&'static str),
    /// Holds back what the server says on the connections that are open now, until released.
    StallOpen,
    /// Delays each request that is sent over TLS, but no handshake.
    Slow(Duration),
    /// Hangs up on everyone, until released.
    Down,
}

#[derive(Default)]
struct Shared {
    fault: Option<Fault>,
    struck: bool,
    /// How many faults have been caused.
    faults: u32,
    from_clients: u64,
    from_server: u64,
    requests: Vec<u8>,
    open: Vec<TcpStream>,
}

type Control = Arc<(Mutex<Shared>, Condvar)>;

pub struct Relay {
    pub address: String,
    control: Control,
}

impl Relay {
    pub fn to(server: &str) -> Self {
        let listener = TcpListener::bind((loopback(), 0)).unwrap();
        let relay = Self {
            address: listener.local_addr().unwrap().to_string(),
            control: Control::default(),
        };
        let (server, control) = (server.to_owned(), relay.control.clone());
        std::thread::spawn(move || {
            for client in listener
                .incoming()
                .flatten()
                .filter(|_| control.0.lock().unwrap().fault != Some(Fault::Down))
            {
                let Ok(server) = TcpStream::connect(&server) else { continue };
                control.0.lock().unwrap().open.push(client.try_clone().unwrap());
                let armed = Arc::new(Mutex::new(false));
                for (from, to, upstream) in [(&client, &server, true), (&server, &client, false)] {
                    let (from, to, control, armed) = (
                        from.try_clone().unwrap(),
                        to.try_clone().unwrap(),
                        control.clone(),
                        armed.clone(),
                    );
                    std::thread::spawn(move || pump(from, to, upstream, &control, &armed));
                }
            }
        });
        relay
    }

    pub fn remote(&self) -> String {
        format!("tcp:{}", self.address)
    }

    pub fn cause(&self, fault: Fault) {
        let mut shared = self.control.0.lock().unwrap();
        (shared.fault, shared.struck) = (Some(fault), false);
        shared.faults += 1;
        if fault == Fault::Down {
            shared.open.drain(..).for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
        }
    }

    pub fn has_struck(&self) -> bool {
        self.control.0.lock().unwrap().struck
    }

    #[track_caller]
    pub fn wait_until_struck(&self) {
        until("the fault to strike", || self.has_struck());
    }

    pub fn release(&self) {
        self.control.0.lock().unwrap().fault = None;
        self.control.1.notify_all();
    }

    /// The bytes that clients have sent, and those that the server has.
    pub fn bytes(&self) -> (u64, u64) {
        let shared = self.control.0.lock().unwrap();
        (shared.from_clients, shared.from_server)
    }

    /// What clients have sent since the last call.
    pub fn take_requests(&self) -> Vec<u8> {
        std::mem::take(&mut self.control.0.lock().unwrap().requests)
    }
}

fn pump(
    mut from: TcpStream,
    mut to: TcpStream,
    upstream: bool,
    (shared, released): &(Mutex<Shared>, Condvar),
    armed: &Mutex<bool>,
) {
    let mut buffer = vec![0; 1 << 18];
    let born = shared.lock().unwrap().faults;
    to.set_nodelay(true).ok();
    while let Ok(size @ 1..) = from.read(&mut buffer) {
        let has = |words: &str| {
            upstream && memchr::memmem::find(&buffer[..size], words.as_bytes()).is_some()
        };
        let fault = shared.lock().unwrap().fault;
        if let Some(Fault::Slow(delay)) = fault
            && upstream
            && buffer[0] == TLS_APPLICATION_DATA
        {
            std::thread::sleep(delay);
        }
        let mut state = shared.lock().unwrap();
        let answering = !upstream && std::mem::take(&mut *armed.lock().unwrap());
        let hold = match state.fault {
            Some(Fault::HoldRequest(words)) => has(words),
            Some(Fault::StallOpen) => !upstream && born < state.faults,
            Some(Fault::HoldReply(_)) if answering => true,
            Some(Fault::LoseReply(_)) if answering => {
                (state.fault, state.struck) = (None, true);
                break;
            }
            Some(Fault::HoldReply(words) | Fault::LoseReply(words)) => {
                *armed.lock().unwrap() |= has(words);
                false
            }
            _ => false,
        };
        state.struck |= hold;
        state = released.wait_while(state, |state| hold && state.fault.is_some()).unwrap();
        if upstream {
            state.from_clients += size as u64;
            state.requests.extend(&buffer[..size]);
        } else {
            state.from_server += size as u64;
        }
        drop(state);
        if to.write_all(&buffer[..size]).is_err() {
            break;
        }
    }
    [from, to].iter().for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
}
