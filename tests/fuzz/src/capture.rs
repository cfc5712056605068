//! Fuzz targets for what only a recorder reads.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail};
use commprobe_abi::Plain;
use commprobe_abi::call::Call;
use commprobe_abi::segment::{self as layout, Cursor, Declaration, Header};
use commprobe_capture::clock::CycleClock;
use commprobe_capture::kernel::btf::Types;
use commprobe_capture::recorder::Recorder;
use commprobe_capture::rings::memory::Mapping;
use commprobe_capture::rings::segment::{Adoption, Segment};
use commprobe_capture::sink::Sink;
use commprobe_capture::{Mode, clock, host};
use commprobe_trace::Note;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

/// Each is a verb, a ring's number, and the bytes of a record.
const ACTION_BYTES: usize = 2 + size_of::<Call>();
const RINGS: usize = 3;
const CHUNKS: usize = 64;

pub fn btf(file: &[u8]) {
    std::hint::black_box(Types::parse(file).map(|types| types.offsets()));
}

/// Two connected queue pairs, and a record of each kind on each.
pub fn rings_seed() -> Vec<u8> {
    let action = |verb: u8, fields: &[(usize, u8)]| {
        let mut bytes = [0; ACTION_BYTES];
        bytes[0] = verb;
        fields.iter().for_each(|(at, value)| bytes[2 + at] = *value);
        bytes
    };
    let pairs = [(1, 2), (2, 1)].map(|(own, peer)| action(0, &[(16, own), (20, peer), (44, 1)]));
    let calls = (2..38).map(|n| action(9, &[(0, n), (24, 1 + n % 2), (32, 64), (40, n / 2)]));
    pairs.into_iter().chain(calls).flatten().collect()
}

/// Plays a job that does as the script says to its shared memory, and records it into `trace`.
pub fn rings(script: &[u8], trace: &Path) -> Result<()> {
    static CYCLES: LazyLock<CycleClock> = LazyLock::new(CycleClock::calibrate);
    let file = File::from(memfd_create(layout::MEMFD_NAME, MFdFlags::MFD_ALLOW_SEALING)?);
    file.set_len(layout::chunk_offset(CHUNKS) as u64)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
    let (job, start) = (Mapping::of(&file, 0)?, clock::now());
    let header = job.header();
    header.magic.store(layout::MAGIC, Relaxed);
    header.lease.store(1, Relaxed);
    header.created.store(start, Relaxed);
    header.is_on_offer.store(1, Relaxed);
    let mut rings = [(); RINGS].map(|()| (header.rings.claim(RINGS), 0, None));

    let mode = if script.len().is_multiple_of(4) { Mode::Continuous } else { Mode::Limited };
    let mut sink = Sink::new(Recorder::new(Box::new(File::create(trace)?), start, mode)?);
    sink.recorder.note(&Note::Start(host::start_note(start, String::new())));
    let adopted = Segment::adopt((std::process::id(), &file), false, &mut sink, &CYCLES)?;
    let Adoption::Done(mut segment) = adopted else { bail!("the rings are not ready") };
    for [verb, ring, bytes @ ..] in script.as_chunks::<ACTION_BYTES>().0 {
        let (ring, mut call) = (*ring as usize % RINGS, Call::from_bytes(bytes).context("short")?);
        match verb {
            0 => {
                let whole = [&[0; 16], &bytes[..], bytes, &[0; 56]].concat();
                let serial = header.last_serial.fetch_add(1, Relaxed);
                let declaration = Declaration::from_bytes(&whole).context("short")?;
                let slot = &header.queue_pairs[serial as usize % layout::QUEUE_PAIRS];
                slot.publish(serial.wrapping_add(1), start, &declaration);
            }
            1 => {
                let reach = std::mem::offset_of!(Header, cursors) + RINGS * size_of::<Cursor>();
                file.write_all_at(&call.id.to_ne_bytes(), call.time % reach as u64)?;
            }
            2 => segment.drain(&mut sink, &CYCLES),
            _ => {
                if *verb > 3 {
                    call.time = start + call.time % clock::SECOND;
                    call.since = if call.since == 0 { 0 } else { start.wrapping_add(call.since) };
                }
                let (cursor, (_, written, chunk)) = (&header.cursors[ring], &mut rings[ring]);
                if *written % layout::CHUNK_RECORDS == 0 {
                    let Some(next) = header.pool.chunks.claim(CHUNKS) else { continue };
                    header.pool.append(cursor, chunk.replace(next), next);
                }
                job.chunks()[chunk.unwrap_or(0)].0[*written % layout::CHUNK_RECORDS].store(&call);
                *written += 1;
                cursor.publish(*written as u64);
            }
        }
    }
    segment.drain(&mut sink, &CYCLES);
    Ok(sink.recorder.finish(start + clock::SECOND)?)
}
