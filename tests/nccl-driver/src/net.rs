//! NCCL's network transports, reached through the symbol table of NVIDIA's own library.

use std::path::Path;

use crate::library::{self, Nccl, out};

pub type Handle = u64;

/// Slots of the table, the same in versions 8, 10 and 12.
mod slot {
    pub const INIT: usize = 1;
    pub const LISTEN: usize = 4;
    pub const CONNECT: usize = 5;
    pub const ACCEPT: usize = 6;
    pub const REGISTER: usize = 7;
    pub const SEND: usize = 10;
    pub const RECEIVE: usize = 11;
    pub const FLUSH: usize = 12;
    pub const TEST: usize = 13;
}

pub struct Net {
    table: &'static [u64; 14],
    version: u32,
    context: Handle,
}

pub struct Buffer {
    pub address: u64,
    pub size: usize,
    pub memory: Handle,
}

impl Net {
    pub fn load(path: &Path, symbol: &str) -> Self {
        let nccl = Nccl::load(path);
        let release = nccl.release;
        let version = match release / 100 {
            221 => 8,
            227 => 10,
            232 => 12,
            _ => panic!("the table of NCCL {release} is not known"),
        };
        let mut net =
            Self { table: unsafe { &*(nccl.address(symbol) as *const _) }, version, context: 0 };
        let mut context = 0;
        net.call(
            slot::INIT,
            &if version == 12 { [out(&mut context), 1, out(&mut -1i32)] } else { [0; 3] },
        );
        net.context = context;
        net
    }

    #[track_caller]
    fn call(&self, slot: usize, arguments: &[u64]) {
        library::call(self.table[slot], arguments);
    }

    /// Gives the sending and the receiving end.
    pub fn connect(&self, sender_device: u64, receiver_device: u64) -> (Handle, Handle) {
        let (mut ticket, mut listener, mut sender, mut receiver) = ([0u64; 16], 0, 0, 0);
        let (mut config, mut device_handle) = (-1i32, 0u64);
        let ticket = out(&mut ticket);
        let context = if self.version == 12 { vec![self.context] } else { vec![] };
        self.call(
            slot::LISTEN,
            &[&context[..], &[receiver_device, ticket, out(&mut listener)]].concat(),
        );
        while sender == 0 || receiver == 0 {
            if sender == 0 {
                let config = if self.version == 10 { vec![out(&mut config)] } else { vec![] };
                let rest = [ticket, out(&mut sender), out(&mut device_handle)];
                self.call(
                    slot::CONNECT,
                    &[&context[..], &[sender_device], &config, &rest].concat(),
                );
            }
            if receiver == 0 {
                self.call(slot::ACCEPT, &[listener, out(&mut receiver), out(&mut device_handle)]);
            }
        }
        (sender, receiver)
    }

    /// NCCL's handle starts with a pointer to its `ibv_mr`, from which it reads the key each time.
    pub fn spoil_remote_key(&self, buffer: &Buffer) {
        const RKEY: u64 = 40;
        unsafe { *((*(buffer.memory as *const u64) + RKEY) as *mut u32) ^= 0xff };
    }

    pub fn register(&self, end: Handle, size: usize) -> Buffer {
        const HOST_MEMORY: u64 = 1;
        let address =
            Box::leak(Box::new(memmap2::MmapMut::map_anon(size).unwrap())).as_mut_ptr() as u64;
        let mut memory = 0;
        self.call(slot::REGISTER, &[end, address, size as u64, HOST_MEMORY, out(&mut memory)]);
        Buffer { address, size, memory }
    }

    /// Gives the request, or 0 while the receiver is not ready.
    pub fn send(&self, end: Handle, buffer: &Buffer, tag: usize) -> Handle {
        let mut request = 0;
        let [a, b] =
            if self.version == 8 { [out(&mut request), 0] } else { [0, out(&mut request)] };
        self.call(
            slot::SEND,
            &[end, buffer.address, buffer.size as u64, tag as u64, buffer.memory, a, b],
        );
        request
    }

    fn columns(buffers: &[Buffer]) -> ([u64; 8], [i32; 8], [u64; 8]) {
        let column = |pick: fn(&Buffer) -> u64| {
            std::array::from_fn(|index| buffers.get(index).map_or(0, pick))
        };
        (
            column(|buffer| buffer.address),
            column(|buffer| buffer.size as u64).map(|size| size as i32),
            column(|buffer| buffer.memory),
        )
    }

    pub fn receive(&self, end: Handle, buffers: &[Buffer]) -> Handle {
        let (mut addresses, mut sizes, mut memories) = Self::columns(buffers);
        let (mut wide_sizes, mut tags, mut events) =
            (sizes.map(|size| size as u64), [0, 1, 2, 3, 4, 5, 6, 7], [0u64; 8]);
        let mut request = 0;
        let (sizes, [a, b]) = match self.version {
            8 => (out(&mut sizes), [out(&mut request), 0]),
            _ => (out(&mut wide_sizes), [out(&mut events), out(&mut request)]),
        };
        self.call(
            slot::RECEIVE,
            &[
                end,
                buffers.len() as u64,
                out(&mut addresses),
                sizes,
                out(&mut tags),
                out(&mut memories),
                a,
                b,
            ],
        );
        request
    }

    /// Gives the request, or 0 if there is nothing to flush.
    pub fn flush(&self, end: Handle, buffers: &[Buffer]) -> Handle {
        let ((mut addresses, mut sizes, mut memories), mut request) = (Self::columns(buffers), 0);
        self.call(
            slot::FLUSH,
            &[
                end,
                buffers.len() as u64,
                out(&mut addresses),
                out(&mut sizes),
                out(&mut memories),
                out(&mut request),
            ],
        );
        request
    }

    pub fn is_done(&self, request: Handle) -> bool {
        let mut done = 0i32;
        self.call(slot::TEST, &[request, out(&mut done), out(&mut [0i32; 8])]);
        done != 0
    }
}
