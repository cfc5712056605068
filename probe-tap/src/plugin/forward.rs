//! Passes events on to the user's own profiler plugins, each in its own version and with its own
//! contexts, handles and mask, so that it sees what it would have seen alone.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, OnceLock};

use commprobe_abi::nccl::{event, layout, state};
use commprobe_abi::verbs::Address;

use super::communicators::{self, Communicator};
use super::descriptor::{Event, payload_of};
use super::handle::{self, Tag};
use super::{Introduction, Profiler, SUCCESS, discovery};

/// Twice what any NCCL takes.
pub const MAX_PLUGINS: usize = 4;
const SHARD_BITS: u32 = 6;
/// Of the stopped events that may yet have children, each shard keeps at least this many.
const MAX_STOPPED: usize = 1024;

static FORWARDER: OnceLock<Option<Forwarder>> = OnceLock::new();

pub struct Forwarder {
    /// NCCL's.
    version: u32,
    pid: i32,
    plugins: Vec<Plugin>,
    /// By the handle that NCCL was given.
    events: [Mutex<Shard>; 1 << SHARD_BITS],
}

struct Plugin {
    version: u32,
    table: Profiler,
    /// Its activation mask, which it may change at any time.
    mask: AtomicU32,
}

#[derive(Clone, Copy, Default)]
struct Forwarded {
    kind: u32,
    context: u64,
    handles: [u64; MAX_PLUGINS],
}

type ByHandle = HashMap<u64, Forwarded, BuildHasherDefault<DefaultHasher>>;

#[derive(Default)]
struct Shard {
    running: ByHandle,
    /// The later ones first.
    stopped: [ByHandle; 2],
}

impl Shard {
    /// One that is still asked for stays, as a graph's call does for all its replays.
    fn get(&mut self, handle: u64) -> Option<Forwarded> {
        let known = self.running.get(&handle).or_else(|| self.stopped[0].get(&handle)).copied();
        known.or_else(|| self.stopped[1].remove(&handle).inspect(|old| self.keep(handle, *old)))
    }

    fn keep(&mut self, handle: u64, stopped: Forwarded) {
        if self.stopped[0].len() == MAX_STOPPED {
            self.stopped.swap(0, 1);
            self.stopped[0].clear();
        }
        self.stopped[0].insert(handle, stopped);
    }
}

/// Whether NCCL would send this kind of event to a plugin with this mask. Children imply parents.
fn wants(mask: u32, kind: u32) -> bool {
    use event::*;
    let operations = PROXY_OP | PROXY_STEP | NET_PLUGIN;
    let below_task = operations | KERNEL_CHANNEL | KERNEL_PHASE;
    let implied_by = match kind {
        PROXY_STEP | PROXY_OP => operations & !PROXY_OP,
        KERNEL_CHANNEL => KERNEL_PHASE,
        COLL | P2P => below_task,
        COPY_ENGINE_COLL => COPY_ENGINE,
        COLL_API => COLL | below_task | COPY_ENGINE,
        P2P_API => P2P | below_task,
        GROUP => COLL | P2P | below_task,
        GROUP_API => !PROXY_CONTROL,
        _ => 0,
    };
    mask & (kind | implied_by) != 0
}

impl Forwarder {
    pub fn load(version: u32) -> Option<&'static Self> {
        let loaded = FORWARDER.get_or_init(|| {
            let found = discovery::plugins(version).into_iter().take(MAX_PLUGINS);
            let plugins = found.map(|(version, table)| Plugin { version, table, mask: 0.into() });
            let plugins = Some(Vec::from_iter(plugins)).filter(|all| !all.is_empty())?;
            let events = std::array::from_fn(|_| Mutex::default());
            Some(Self { version, pid: std::process::id() as i32, plugins, events })
        });
        loaded.as_ref()
    }

    #[inline(always)]
    pub fn get() -> Option<&'static Self> {
        FORWARDER.get()?.as_ref()
    }

    pub fn mask(&self) -> u32 {
        self.plugins.iter().fold(0, |all, plugin| all | plugin.mask.load(Relaxed))
    }

    pub fn init(&self, communicator: &Communicator, introduction: Introduction) {
        for ((plugin, kept), index) in self.plugins.iter().zip(&communicator.contexts).zip(0..) {
            let [a, b, c, d, e, f, g, h] =
                introduction.arguments(plugin.version, plugin.mask.as_ptr() as Address);
            let mut context = 0;
            // SAFETY: these are the arguments of its version, and the mask lasts for ever.
            if unsafe { (plugin.table.init)(&mut context, a, b, c, d, e, f, g, h) } == SUCCESS {
                kept.store(context, Relaxed);
                communicator.accepted.fetch_or(1 << index, Relaxed);
            }
        }
    }

    /// The plugins that took the communicator on, with their places and contexts.
    fn serving<'a>(
        &'a self,
        it: &'a Communicator,
    ) -> impl Iterator<Item = (usize, &'a Plugin, u64)> {
        let all = self.plugins.iter().zip(&it.contexts).enumerate();
        all.filter(|(index, _)| it.accepted.load(Relaxed) >> index & 1 == 1)
            .map(|(index, (plugin, context))| (index, plugin, context.load(Relaxed)))
    }

    pub fn finalize(&self, communicator: &Communicator) {
        for (_, plugin, context) in self.serving(communicator).filter(|it| it.2 != 0) {
            // SAFETY: the context is the plugin's own.
            unsafe { (plugin.table.finalize)(context) };
        }
    }

    fn shard(&self, handle: u64) -> Option<MutexGuard<'_, Shard>> {
        self.events.get(commprobe_abi::place_in_table(handle, SHARD_BITS))?.lock().ok()
    }

    fn forwarded(&self, handle: u64) -> Forwarded {
        self.shard(handle).and_then(|mut shard| shard.get(handle)).unwrap_or_default()
    }

    /// A proxy's operation for another process has that process's context and parent. A plugin
    /// tells so by the pid, and only compares the parent.
    fn foreign_parent(&self, context: u64, event: &Event) -> Forwarded {
        let collective = Tag::Collective.id_in(event.parent);
        let own =
            collective.and_then(|collective| communicators::of_collective(context, collective));
        let context = own.or_else(|| communicators::get(context)).map_or(1, |it| it.context);
        Forwarded { kind: event::COLL, context, handles: [event.parent; _] }
    }

    /// Gives the handle for NCCL, which is `own` unless that does not tell the event from others.
    pub fn start(&self, context: u64, event: &Event, own: u64) -> u64 {
        let parent = match event.kind {
            event::PROXY_OP if event.operation().pid != self.pid => {
                self.foreign_parent(context, event)
            }
            _ => self.forwarded(event.parent),
        };
        let group = event.group().map(|group| self.forwarded(group)).unwrap_or_default();
        let inherits = event.kind & event::ON_PROXY != 0 && parent.kind != 0;
        let context = if inherits { parent.context } else { context };
        let needs_parent = self.version <= 4 && event.kind & (event::COLL | event::P2P) != 0
            || self.version <= 3 && event.kind == event::PROXY_STEP;
        let mut started = Forwarded { kind: event.kind, context, ..Forwarded::default() };
        for (index, plugin, context) in
            communicators::get(context).into_iter().flat_map(|it| self.serving(it))
        {
            let [parent, group] =
                [parent, group].map(|it| it.handles.get(index).copied().unwrap_or(0));
            if let Some(handle) = started.handles.get_mut(index)
                && event.kind & layout::kinds(plugin.version) != 0
                && wants(plugin.mask.load(Relaxed), event.kind)
                && (parent != 0 || !needs_parent)
            {
                let descriptor = event.restated(plugin.version, parent, group);
                // SAFETY: the context, the descriptor and its handles are the plugin's own.
                unsafe { (plugin.table.start)(context, handle, descriptor.as_ptr() as Address) };
            }
        }
        if started.handles == [0; _] {
            return own;
        }
        let handle = if own == 0 || event.kind == event::GROUP { handle::new_other() } else { own };
        if let Some(mut shard) = self.shard(handle) {
            shard.running.insert(handle, started);
        }
        handle
    }

    fn holders(&self, event: Forwarded) -> impl Iterator<Item = (&Plugin, u64)> {
        self.plugins.iter().zip(event.handles).filter(|(_, handle)| *handle != 0)
    }

    pub fn stop(&self, handle: u64, descriptor: Address) {
        let stopped = self.shard(handle).and_then(|mut shard| {
            let stopped = shard.running.remove(&handle)?;
            if stopped.kind & event::ON_PROXY == 0 {
                shard.keep(handle, stopped);
            }
            Some(stopped)
        });
        for (plugin, handle) in self.holders(stopped.unwrap_or_default()) {
            // SAFETY: the handle is the plugin's own. One that reads the descriptor is of version 8.
            unsafe { (plugin.table.stop)(handle, descriptor) };
        }
    }

    pub fn record_state(&self, handle: u64, state: i32, arguments: Address) {
        for (plugin, handle) in self.holders(self.forwarded(handle)) {
            let is_older = plugin.version < self.version;
            let arguments = if is_older { payload_of(self.version, arguments) } else { arguments };
            if plugin.version >= 4 || state < state::FIRST_OF_VERSION_4.into() {
                // SAFETY: the handle is the plugin's own, and the arguments are of its version.
                unsafe { (plugin.table.record_state)(handle, state, arguments) };
            }
        }
    }
}
