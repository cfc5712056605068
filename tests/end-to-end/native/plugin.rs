//! The profiler plugin, under a driver that replays NCCL's calls.

use std::mem::offset_of;

use commprobe_abi::nccl::{Descriptor, ProxyOp, event, layout, state};

use super::command_line::outcome;
use crate::support::driver::{self, Endless, traced, transport};
use crate::support::{Report, Scratch};

trials! {
    its_structs_match_nccls_debug_information [workloads, gdb],
    every_abi_version_names_each_step [workloads],
    the_profiler_code_of_nccl_2_27_shows_it_every_collective [workloads],
    steps_come_from_the_plugin_where_no_verbs_call_is_seen [workloads],
    foreign_pointers_under_pxn_are_never_followed [workloads],
    collectives_hidden_in_graphs_are_pointed_out [workloads],
    the_users_own_plugin_sees_what_it_would_have_seen_alone [workloads],
    a_dormant_plugin_wakes_for_a_later_recording [workloads],
}

/// Six collectives of ten steps on each of two channels.
fn run(scratch: &Scratch, settings: &str, flags: &str) -> (Report, String) {
    let words = transport(
        "2.27.5",
        &format!("--collectives 6 --channels 2 --depth 4 --sizes 8,20000 {flags}"),
    );
    let printed = traced(scratch, "", settings, &words).1;
    (scratch.report_with("--steps"), printed)
}

fn its_structs_match_nccls_debug_information() {
    let (body, coll, p2p) = (size_of::<Descriptor>(), layout::coll(4), layout::p2p(4));
    let offsets = [
        ("parentObj", offset_of!(Descriptor, parent)),
        ("rank", offset_of!(Descriptor, rank)),
        ("coll.seqNumber", body + coll.sequence),
        ("coll.func", body + coll.function),
        ("coll.algo", body + coll.algorithm),
        ("coll.proto", body + coll.protocol),
        ("p2p.func", body + p2p.function),
        ("p2p.peer", body + p2p.peer),
        ("proxyOp.pid", body + offset_of!(ProxyOp, pid)),
        ("proxyOp.channelId", body + offset_of!(ProxyOp, channel)),
        ("proxyOp.peer", body + offset_of!(ProxyOp, peer)),
        ("proxyOp.isSend", body + offset_of!(ProxyOp, is_send)),
        ("proxyStep.step", body),
    ];
    let descriptor = "((ncclProfilerEventDescr_v4_t*)0)";
    let mut facts: Vec<_> = offsets
        .iter()
        .map(|(field, offset)| (format!("&{descriptor}->{field}"), *offset))
        .collect();
    for (index, entry) in
        ["name", "init", "startEvent", "stopEvent", "recordEventState", "finalize"]
            .iter()
            .enumerate()
    {
        facts.push((format!("&((ncclProfiler_v4_t*)0)->{entry}"), index * 8));
    }
    facts.extend([
        (format!("sizeof(*{descriptor})"), body + 8 * layout::body_words(4)),
        (format!("sizeof({descriptor}->type)"), 1),
        ("&((ncclProfilerEventStateArgs_v4_t*)0)->proxyStep.transSize".to_owned(), 0),
    ]);
    for (name, value) in [
        ("ncclProfileColl", event::COLL),
        ("ncclProfileP2p", event::P2P),
        ("ncclProfileProxyOp", event::PROXY_OP),
        ("ncclProfileProxyStep", event::PROXY_STEP),
        ("ncclProfilerProxyStepSendGPUWait", state::SEND_GPU_WAIT.into()),
        ("ncclProfilerProxyStepSendPeerWait_v4", state::SEND_PEER_WAIT.into()),
        ("ncclProfilerProxyStepSendWait", state::SEND_WAIT.into()),
        ("ncclProfilerProxyStepRecvWait", state::RECV_WAIT.into()),
        ("ncclProfilerProxyStepRecvFlushWait", state::RECV_FLUSH_WAIT.into()),
        ("ncclProfilerProxyStepRecvGPUWait", state::RECV_GPU_WAIT.into()),
    ] {
        facts.push((name.to_owned(), value as usize));
    }
    let mut gdb = Scratch::new().program("gdb", "--batch --nx");
    gdb.current_dir("/").arg(driver::file("libnccl-2.27.5.so"));
    facts.iter().for_each(|(expression, _)| {
        _ = gdb.arg("-ex").arg(format!("printf \"%ld\\n\", (long){expression}"))
    });
    let (_, values, errors) = outcome(&mut gdb);
    let expected: Vec<_> = facts.iter().map(|(_, value)| value.to_string()).collect();
    assert_eq!(values.lines().collect::<Vec<_>>(), expected, "{errors}");
}

#[track_caller]
fn assert_all_named(report: &Report) {
    let [collective] = report.collectives.as_slice() else { panic!("{:?}", report.collectives) };
    let names = [
        &collective.communicator,
        &collective.function,
        collective.algorithm.as_ref().unwrap(),
        collective.protocol.as_ref().unwrap(),
    ];
    assert_eq!(names, ["0xabcdef01234", "AllReduce", "RING", "SIMPLE"]);
    assert_eq!((collective.calls, collective.steps, collective.states.len()), (12, 120, 6));
    assert!(collective.states.values().all(|state| state.steps == 120), "{:?}", collective.states);
    let hops: Vec<_> = report
        .hops
        .iter()
        .map(|hop| (hop.from.as_deref(), hop.to.as_deref(), hop.channel))
        .collect();
    assert_eq!(hops, [0, 1].map(|channel| (Some("0"), Some("1"), Some(channel))));
    let mut places: Vec<_> = report
        .steps
        .iter()
        .map(|step| step.nccl.as_ref().unwrap())
        .map(|at| (at.sequence.unwrap(), at.channel, at.step))
        .collect();
    places.sort_unstable();
    assert_eq!(
        places,
        (0..120).map(|index| (index / 20, index / 10 % 2, index % 10)).collect::<Vec<_>>()
    );
    assert!(report.notices.is_empty(), "{:?}", report.notices);
}

/// That release starts a group's collectives only if the plugin gave the group a handle.
fn the_profiler_code_of_nccl_2_27_shows_it_every_collective() {
    let scratch = Scratch::new();
    let words =
        |count: u32| format!("enqueue {} {count}", driver::file("libnccl-2.27.5.so").display());
    let report = traced(&scratch, "", "", &words(100)).0;
    assert_eq!(
        (report.collectives[0].function.as_str(), report.collectives[0].calls),
        ("AllReduce", 100)
    );

    let job = Endless::with_dormant_tap(&scratch, &words(0));
    let (report, _) = scratch.record(&mut scratch.tracer(&format!("-p {} -d 0.3", job.pid())));
    let masks: u32 = job.finish().trim().parse().unwrap();
    assert!(report.collectives[0].calls > 0 && masks & event::PROXY_STEP != 0);
}

fn every_abi_version_names_each_step() {
    for version in 1..=8 {
        let (report, sent) = run(&Scratch::new(), "", &format!("--plugin {version}"));
        assert_eq!(report.totals(), sent);
        assert_all_named(&report);
    }
}

/// As with a provider that is driven directly.
fn steps_come_from_the_plugin_where_no_verbs_call_is_seen() {
    for version in [1, 3, 5] {
        let (report, sent) =
            run(&Scratch::new(), "MOCK_HIDDEN=mock_0", &format!("--plugin {version}"));
        assert_eq!(report.totals(), sent);
        assert_all_named(&report);
        let hop = &report.hops[0];
        assert_eq!(
            (hop.sender.device.as_deref(), hop.basis.as_str()),
            (Some("nccl-net"), "one-way")
        );
        assert!(hop.timed_steps == 60 && !hop.alpha_ns.phases.contains_key("poll"), "{hop:?}");
    }
}

fn foreign_pointers_under_pxn_are_never_followed() {
    let (report, sent) = run(&Scratch::new(), "", "--plugin 4 --pxn");
    assert_eq!(report.totals(), sent);
    assert!(
        report.steps.iter().all(|step| step.nccl.as_ref().is_some_and(|at| at.sequence.is_none()))
    );
}

fn collectives_hidden_in_graphs_are_pointed_out() {
    let (report, sent) = run(&Scratch::new(), "", "--plugin 6 --graphs");
    assert_eq!((report.totals(), report.collectives[0].steps), (sent, 60));
    let notice = &report.notices[0];
    assert!(
        notice.kind == "hidden-collectives"
            && notice.text.contains("60 steps")
            && notice.text.contains("CUDA graph")
    );
}

fn the_users_own_plugin_sees_what_it_would_have_seen_alone() {
    let scratch = Scratch::new();
    let plugin = driver::file("profilers/libnccl-profiler-v4.so");
    for (mask, flags) in [(event::PROXY_STEP, ""), (event::PROXY_STEP, "--pxn"), (event::COLL, "")]
    {
        let settings =
            format!("NCCL_PROFILER_PLUGIN={} MOCK_PROFILER_MASK={mask}", plugin.display());
        let words = transport(
            "2.27.5",
            &format!("--collectives 6 --channels 2 --depth 4 --sizes 8,20000 --plugin 4 {flags}"),
        );
        let alone = outcome(driver::add_to(&mut scratch.program("env", ""), &settings, &words)).1;
        assert!(alone.starts_with("own plugin v4: "), "{alone}");
        for version in [4, 6, 7, 8] {
            let (report, printed) =
                run(&scratch, &settings, &format!("--plugin {version} {flags}"));
            assert_eq!(printed, alone);
            if flags.is_empty() {
                assert_all_named(&report);
            }
        }
    }
}

fn a_dormant_plugin_wakes_for_a_later_recording() {
    let scratch = Scratch::new();
    let job = Endless::with_dormant_tap(
        &scratch,
        &transport("2.27.5", "--collectives 0 --sizes 500000 --plugin 4"),
    );
    let (report, _) = scratch.record(&mut scratch.tracer(&format!("-p {} -d 0.3", job.pid())));
    assert!(
        report.source("plugin").state == "on" && report.collectives[0].steps > 100,
        "{:?}",
        report.collectives
    );
    job.finish();
}
