//! Any events read back as they were written, and any damage is noticed.

#![allow(clippy::unwrap_used, reason = "a failure here is the test's failure")]

use commprobe_testing::strategies::{self, seeded};
use commprobe_trace::{Block, Event, EventKind, Note, Reader, Tid, Timestamp, Writer};
use proptest::prelude::*;

fn written(blocks: &[Vec<Event>]) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new()).unwrap();
    for events in blocks {
        writer.note(&Note::End { time: Timestamp(events.len() as u64) }).unwrap();
        events.iter().for_each(|event| writer.event(event).unwrap());
        writer.end_block().unwrap();
    }
    writer.finish().unwrap()
}

fn read(file: &[u8]) -> (Vec<Vec<Event>>, Option<String>) {
    let (mut reader, mut block) = (Reader::open(file).unwrap(), Block::default());
    let mut blocks = Vec::new();
    while reader.next_block(&mut block).unwrap() {
        assert_eq!(block.notes, [Note::End { time: Timestamp(block.events.len() as u64) }]);
        blocks.push(block.events.clone());
    }
    (blocks, reader.damage().map(str::to_owned))
}

fn blocks() -> impl Strategy<Value = Vec<Vec<Event>>> {
    prop::collection::vec(prop::collection::vec(strategies::event(), 0..40), 1..4)
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn events_read_back_as_written(blocks in blocks()) {
        prop_assert_eq!(read(&written(&blocks)), (blocks, None));
    }

    #[test]
    fn a_cut_file_reads_up_to_the_cut(blocks in blocks(), cut: prop::sample::Index) {
        let file = written(&blocks);
        let length = 1 + cut.index(file.len() - 1);
        let (found, damage) = read(&file[..length]);
        let whole = (0..blocks.len()).rfind(|n| written(&blocks[..*n]).len() <= length);
        prop_assert_eq!(&found, &blocks[..whole.unwrap_or(0)]);
        prop_assert_eq!(damage.is_some(), length > written(&found).len());
    }

    #[test]
    fn a_flipped_bit_is_noticed(blocks in blocks(), at: prop::sample::Index, bit in 0..8u8) {
        let mut file = written(&blocks);
        let at = 16 + at.index(file.len() - 16);
        file[at] ^= 1u8 << bit;
        let (found, damage) = read(&file);
        prop_assert!(damage.is_some());
        prop_assert!(found.len() < blocks.len() && blocks.starts_with(&found));
    }

    #[test]
    fn a_block_that_is_missing_or_repeated_is_noticed(mut blocks in blocks(), at: prop::sample::Index, copies in prop_oneof![Just(0), Just(2)]) {
        let at = at.index(blocks.len());
        blocks.push(vec![Event { time: Timestamp::NEVER, tid: Tid(0), cpu: 0, kind: EventKind::Exit }; 40]);
        let (file, [start, end]) = (written(&blocks), [at, at + 1].map(|n| written(&blocks[..n]).len()));
        let (found, damage) = read(&[&file[..start], &file[start..end].repeat(copies), &file[end..]].concat());
        prop_assert!(damage.is_some_and(|why| why.contains("missing or repeated")));
        prop_assert_eq!(&found, &blocks[..at + copies / 2]);
    }
}
