//! Passes events on to the profiler plugin that the user had set, since NCCL loads only one.
//!
//! NCCL gets that plugin's own contexts and handles, so it sees what it would have seen alone, in
//! any process. The tap's handles are kept beside them, in a table that may forget.

#![allow(unsafe_code)]

use std::env;
use std::ffi::CString;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use commprobe_abi::nccl::{Coll, Descriptor, NEXT_PLUGIN_VARIABLE, P2p, ProxyOp, event};
use commprobe_abi::verbs::Address;

use super::events::is_own;
use super::{Communicator, InitV4, InitV5, Profiler, SUCCESS, V4};
use crate::sys::{self, Library};

/// Handles that hash alike share a set, whose oldest makes way.
const SET_BITS: u32 = 12;
const WAYS: usize = 4;

/// The plugin was found, but has none of the versions that NCCL and the tap share.
#[derive(Clone, Copy)]
pub struct Incompatible;

static NEXT: OnceLock<Result<Option<Next>, Incompatible>> = OnceLock::new();

pub struct Next {
    version: u32,
    /// NCCL's descriptors are of this version.
    host_version: u32,
    table: Profiler<Address>,
    pid: i32,
    /// The plugin's own activation mask, which it may change at any time.
    mask: AtomicU32,
    has_failed: AtomicBool,
    /// Each of its contexts, and its communicator's hash.
    contexts: Box<[[AtomicU64; 2]]>,
    handles: Box<[[Alias; WAYS]]>,
}

/// One of the plugin's recent handles, and the tap's for the same event.
#[derive(Default)]
struct Alias {
    theirs: AtomicU64,
    own: AtomicU64,
    stored: AtomicU64,
}

/// Searches as NCCL does.
fn open_library() -> Option<Library> {
    let names = match env::var(NEXT_PLUGIN_VARIABLE) {
        Ok(name) => vec![name.clone(), format!("libnccl-profiler-{name}.so")],
        Err(_) => vec!["libnccl-profiler.so".to_owned()],
    };
    names.into_iter().find_map(|name| Library::open(&CString::new(name).ok()?))
}

/// Whether NCCL would send this kind of event to a plugin with this mask. Children imply parents.
fn wants(mask: u32, kind: u32) -> bool {
    use event::*;
    let operations = PROXY_OP | PROXY_STEP | NET_PLUGIN;
    let below_task = operations | KERNEL_CHANNEL;
    let implied_by = match kind {
        PROXY_STEP => NET_PLUGIN,
        PROXY_OP => operations,
        COLL | P2P => below_task,
        COLL_API => COLL | below_task,
        P2P_API => P2P | below_task,
        GROUP => COLL | P2P | below_task,
        GROUP_API => GROUP | COLL | P2P | COLL_API | P2P_API | KERNEL_LAUNCH | below_task,
        // The tap's mask never causes the others.
        _ => u32::MAX,
    };
    mask & (kind | implied_by) != 0
}

impl Next {
    pub fn load(host_version: u32) -> Result<Option<&'static Self>, Incompatible> {
        let loaded = NEXT.get_or_init(|| {
            let Some(library) = open_library() else { return Ok(None) };
            let symbol =
                |version| library.symbol(&CString::new(format!("ncclProfiler_v{version}")).ok()?);
            let found =
                (4..=host_version).rev().find_map(|version| Some((version, symbol(version)?)));
            let (version, address) = found.ok_or(Incompatible)?;
            // SAFETY: that is the symbol's type, and every `init` is a pointer.
            let table = unsafe { (address as *const Profiler<Address>).read() };
            // SAFETY: both names are C strings.
            let name = |name| unsafe { std::ffi::CStr::from_ptr(name) };
            let pairs = |count| (0..count).map(|_| Default::default()).collect();
            // Another copy of the tap would pass each event on for ever.
            Ok((name(table.name) != name(V4.name)).then(|| Self {
                version,
                host_version,
                table,
                pid: std::process::id() as i32,
                mask: AtomicU32::new(0),
                has_failed: AtomicBool::new(false),
                contexts: pairs(1024),
                handles: (0..1 << SET_BITS).map(|_| Default::default()).collect(),
            }))
        });
        loaded.as_ref().map(Option::as_ref).map_err(|error| *error)
    }

    #[inline(always)]
    pub fn get() -> Option<&'static Self> {
        NEXT.get()?.as_ref().ok()?.as_ref()
    }

    pub fn mask(&self) -> u32 {
        if self.has_failed.load(Relaxed) { 0 } else { self.mask.load(Relaxed) }
    }

    /// Gives the plugin's context, unless it has failed.
    pub fn init(&self, communicator: Communicator) -> Option<u64> {
        let Communicator { hash, name, nodes, ranks, rank, logger } = communicator;
        let (mut context, mask) = (0, self.mask.as_ptr());
        // SAFETY: that is the type of this version's `init`, and the mask lasts for ever.
        let result = unsafe {
            match self.version {
                4 => std::mem::transmute::<Address, InitV4>(self.table.init)(
                    &mut context,
                    mask,
                    name,
                    hash,
                    nodes,
                    ranks,
                    rank,
                    logger,
                ),
                _ => std::mem::transmute::<Address, InitV5>(self.table.init)(
                    &mut context,
                    hash,
                    mask,
                    name,
                    nodes,
                    ranks,
                    rank,
                    logger,
                ),
            }
        };
        if result != SUCCESS {
            self.has_failed.store(true, Relaxed);
            return None;
        }
        let free = self
            .contexts
            .iter()
            .find(|[_, owner]| owner.compare_exchange(0, hash, Relaxed, Relaxed).is_ok());
        free.inspect(|[theirs, _]| theirs.store(context, Relaxed));
        Some(context)
    }

    fn context(&self, context: u64) -> Option<&AtomicU64> {
        let mut live = self.contexts.iter().filter(|[_, hash]| hash.load(Relaxed) != 0);
        live.find(|[theirs, _]| theirs.load(Relaxed) == context).map(|[_, hash]| hash)
    }

    pub fn finalize(&self, context: u64) {
        self.context(context).inspect(|hash| hash.store(0, Relaxed));
        if !self.has_failed.load(Relaxed) {
            // SAFETY: the context is the plugin's own.
            unsafe { (self.table.finalize)(context) };
        }
    }

    fn set_of(&self, handle: u64) -> impl Iterator<Item = &Alias> {
        self.handles.get(crate::place_in_table(handle, SET_BITS)).into_iter().flatten()
    }

    fn alias(&self, handle: u64) -> Option<&Alias> {
        self.set_of(handle).find(|alias| alias.theirs.load(Relaxed) == handle)
    }

    fn remember(&self, theirs: u64, own: u64) {
        let oldest = || self.set_of(theirs).min_by_key(|alias| alias.stored.load(Relaxed));
        if let Some(alias) = self.alias(theirs).or_else(oldest) {
            alias.stored.store(crate::clock::stamp(), Relaxed);
            alias.own.store(own, Relaxed);
            alias.theirs.store(theirs, Relaxed);
        }
    }

    /// The tap's handle for the event that NCCL knows by `handle`, or 0.
    fn own(&self, handle: u64) -> u64 {
        if is_own(handle) {
            handle
        } else {
            self.alias(handle).map_or(0, |alias| alias.own.load(Relaxed))
        }
    }

    /// Starts the event in both plugins, and gives the handle for NCCL.
    ///
    /// # Safety
    /// `head` must be the start of the descriptor at `address`.
    pub unsafe fn start(
        &self,
        context: u64,
        head: &Descriptor,
        address: Address,
        start_own: impl FnOnce(u64, &Descriptor) -> u64,
    ) -> u64 {
        let (kind, body) = (head.kind as u32, address + size_of::<Descriptor>() as u64);
        // SAFETY: the kind says which struct the body is.
        let is_foreign =
            kind == event::PROXY_OP && unsafe { sys::read::<ProxyOp>(body) }.pid != self.pid;
        let (hash, parent) = match self.context(context) {
            _ if is_foreign => (0, if is_own(head.parent) { head.parent } else { 0 }),
            found => (found.map_or(context, |hash| hash.load(Relaxed)), self.own(head.parent)),
        };
        let theirs = if wants(self.mask(), kind) {
            // SAFETY: the caller vouches for the descriptor.
            unsafe { self.pass_on(context, kind, address) }
        } else {
            0
        };
        let own = start_own(hash, &Descriptor { parent, ..*head });
        if theirs == 0 {
            return own;
        }
        self.remember(theirs, own);
        theirs
    }

    unsafe fn pass_on(&self, context: u64, kind: u32, address: Address) -> u64 {
        const V4_WORDS: usize = (size_of::<Descriptor>() + size_of::<Coll>()) / 8;
        let is_downgraded = self.version == 4 && self.host_version > 4;
        if is_downgraded && kind > 0xff {
            return 0;
        }
        let group_at = |body| address + (size_of::<Descriptor>() + body) as u64;
        // SAFETY: the descriptor of every version has these fields.
        unsafe {
            let mut copy: [u64; V4_WORDS] = sys::read(address);
            let parent = match kind {
                event::COLL if is_downgraded => sys::read(group_at(size_of::<Coll>())),
                event::P2P if is_downgraded => sys::read(group_at(size_of::<P2p>())),
                _ => copy[1],
            };
            // The events that can have one of the tap's handles as a parent all fit the copy.
            let is_changed = is_downgraded || is_own(parent);
            copy[1] = if is_own(parent) { 0 } else { parent };
            let mut handle = 0;
            (self.table.start)(
                context,
                &mut handle,
                if is_changed { copy.as_ptr() as Address } else { address },
            );
            handle
        }
    }

    /// Passes the stop on if the event is the plugin's, and gives the tap's handle.
    pub fn stop(&self, handle: u64) -> u64 {
        let own = self.own(handle);
        if !is_own(handle) {
            // SAFETY: the handle is the plugin's own.
            unsafe { (self.table.stop)(handle) };
        }
        own
    }

    pub fn record_state(&self, handle: u64, state: i32, arguments: Address) -> u64 {
        if !is_own(handle) {
            // SAFETY: the handle is the plugin's own, and the arguments are NCCL's.
            unsafe { (self.table.record_state)(handle, state, arguments) };
        }
        self.own(handle)
    }
}
