//! `report` of several traces: real ones of one host, and simulated ones of many.

use std::fs;

use nix::sys::signal::Signal;

use super::command_line::outcome;
use crate::support::bench::launch;
use crate::support::cluster::Merged;
use crate::support::needs::allowed_cpus;
use crate::support::{Background, Scratch, commprobe, succeeded};
use crate::workloads;

trials! {
    mpiruns_ranks_are_joined_on_their_hosts_clock [mpirun],
    a_starved_rank_is_named_across_two_traces [ebpf, two_cpus],
    a_stopped_rank_is_named_once [ebpf, two_cpus],
    a_folder_is_read_as_people_leave_it,
    the_keys_are_kept,
}

fn mpiruns_ranks_are_joined_on_their_hosts_clock() {
    let (scratch, tool) = (Scratch::new(), commprobe());
    let words = format!(
        "--allow-run-as-root --oversubscribe -n 3 {tool} trace collective --probe tap -o run/%h.trace \
         -- {tool} bench all-reduce -b 1K -w 0 -n 20"
    );
    succeeded(scratch.program("mpirun", &words).output().unwrap());
    let merged = Merged::of(&scratch, "run");
    merged.assert_all_paired(3);
    assert_eq!((merged.list("traces").len(), merged.list("hosts").len()), (3, 1));
    for (link, rank) in merged.list("links").iter().zip(0..) {
        assert!(link["sender"]["rank"] == rank && link["receiver"]["rank"] == (rank + 1) % 3);
        assert!(link["paired"] == 80 && link["one_way_ns"]["error"] == 500, "{link}");
        assert!(link["one_way_ns"]["max"].is_u64(), "{link}");
    }
    let steps = Merged::of(&scratch, "run --steps").0["steps"].take();
    let steps = steps.as_array().unwrap();
    assert!(
        steps.len() == 480 && steps.iter().all(|it| it["from"].is_string() && it["to"].is_string())
    );
}

fn bench() -> String {
    let meeting = 20_000 + std::process::id() % 10_000;
    let cpus = format!("{},{}", allowed_cpus()[0], allowed_cpus()[1]);
    format!(
        "bench all-reduce -b 1K -w 0 --proxy inline --compute 50us --proxy-cpu {cpus} --meet 127.0.0.1:{meeting}"
    )
}

fn a_starved_rank_is_named_across_two_traces() {
    let scratch = Scratch::new();
    let _hog = workloads::spinner(&scratch, "updatedb", allowed_cpus()[1]);
    let ranks = [0, 1].map(|rank| {
        let words = format!("trace collective -o run/ -- {} {} -d 1s", commprobe(), bench());
        launch(&mut scratch.command(&words), rank, 2)
    });
    ranks.into_iter().for_each(|rank| _ = succeeded(rank.wait_with_output().unwrap()));
    let merged = Merged::of(&scratch, "run");
    merged.assert_all_paired(2);
    merged.assert_starved(1, "updatedb", 0);
    merged.assert_path_held_by(1, "updatedb");
}

fn a_stopped_rank_is_named_once() {
    let scratch = Scratch::new();
    let ranks = [0, 1].map(|rank| {
        let mut command = scratch.command(&format!("{} -d 60s", bench()));
        Background::start(command.env("RANK", rank.to_string()).env("WORLD_SIZE", "2"))
    });
    let tracers = [0, 1].map(|rank| {
        let words = format!("trace collective -p {} -d 2.5s -o {rank}.trace", ranks[rank].pid());
        Background::start(&mut scratch.command(&words))
    });
    std::thread::sleep(std::time::Duration::from_millis(1000));
    ranks[1].signal(Signal::SIGSTOP);
    tracers.into_iter().for_each(|mut tracer| assert!(tracer.0.wait().unwrap().success()));
    let findings = Merged::of(&scratch, "0.trace 1.trace").0["findings"].take();
    let hangs = findings.as_array().unwrap().iter().filter(|it| it["cause"] == "stalled-rank");
    assert!(
        hangs.map(|it| &it["rank"]).eq([1].iter()) && findings[0]["victims"][0] == 0,
        "{findings}"
    );
}

fn simulated(words: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.simulate("run", words);
    scratch
}

fn a_folder_is_read_as_people_leave_it() {
    let scratch = simulated("--starved 1");
    let at = |name: &str| scratch.path("run").join(name);
    let whole = fs::read(at("node003.trace")).unwrap();
    fs::write(at("node003.trace"), &whole[..whole.len() - 10]).unwrap();
    fs::rename(at("node002.trace"), at("copied")).unwrap();
    fs::copy(at("node001.trace"), at("node001 (1).trace")).unwrap();
    for (name, text) in [("slurm-1.out", "done"), ("._node000.trace", "\0"), ("\x1b[2J.trace", "")]
    {
        fs::write(at(name), text).unwrap();
    }
    fs::create_dir(at("empty")).unwrap();
    let merged = Merged::of(&scratch, "run/ run/node000.trace");
    assert_eq!(
        merged.notices(),
        ["unreadable", "duplicate", "duplicate", "unreadable", "missing-hosts"]
    );
    merged.assert_starved(1, "hog", 3);

    let output = scratch.command("report run --fail-on warning").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.code() == Some(3) && !text.contains('\x1b'), "{text}");
    assert!(text.contains("\na simulated job · 3 hosts · 6 ranks"), "{text}");
    for (words, said) in [
        ("report run/empty", "run/empty: it has no trace"),
        ("report run absent", "cannot report on absent"),
        ("report run/slurm-1.out run/slurm-1.out", "none of the files can be read"),
    ] {
        let (code, _, message) = outcome(&mut scratch.command(words));
        assert!(code == 1 && message.contains(said), "{message}");
    }
}

fn the_keys_are_kept() {
    let report = Merged::of(&simulated("--starved 5 --plugin"), "run").0;
    for (path, keys) in [
        ("", "schema capture notices hops threads findings verdict cluster"),
        ("/hops/0/receiver", "host rank pid device"),
        ("/threads/0", "host pid tid role"),
        (
            "/cluster",
            "left_out missing_addresses missing_ranks joined_collectives slow_collective_count",
        ),
        ("/cluster/traces/0", "file start_ns capture ports placement"),
        ("/cluster/hosts/1", "name ranks steps stalled_share"),
        (
            "/cluster/hosts/1/clock",
            "reference at_ns offset_ns wall_offset_ns error_ns drift_ppm drift_error_ppm",
        ),
        (
            "/cluster/links/0",
            "sender receiver device queue_pair sent received paired arrived_before_sent held_ns",
        ),
        ("/cluster/links/0/one_way_ns", "p50 p99 max error"),
        (
            "/cluster/critical_path/0",
            "host rank pid held_ns count longest_ns longest_at_ns cause culprit or_ranks",
        ),
        (
            "/cluster/slow_collectives/0",
            "communicator function sequence ranks duration_ns usual_ns transfers_away holder",
        ),
        ("/cluster/outliers/0", "kind host device measure value usual"),
    ] {
        let object = report.pointer(path).unwrap().as_object().unwrap();
        keys.split(' ').for_each(|key| assert!(object.contains_key(key), "{path}/{key}"));
    }
}
