//! Which processes are ranks.

use commprobe_trace::Pid;

use super::*;

/// The members of a host whose launcher has its own number, as has a helper beside the workers.
fn ranks_under_launcher(host: u32) -> Vec<(u32, Option<u32>)> {
    let mut script = Script::new();
    let family =
        [(10, 9, host), (11, 10, host), (12, 10, host), (13, 11, 8 * host), (14, 11, 8 * host + 1)];
    for (pid, parent, rank) in family.into_iter().filter(|it| host != 0 || it.0 != 12) {
        let (parent, rank) = (Some(parent), Some(rank));
        script.notes.push(Note::Process(Process {
            pid: Pid(pid),
            parent: parent.map(Pid),
            rank,
            ..Process::default()
        }));
    }
    script.run().0.evidence.members.iter().map(|(pid, member)| (pid.0, member.rank)).collect()
}

#[test]
fn a_launcher_and_its_helpers_are_no_ranks() {
    assert_eq!(ranks_under_launcher(1), [(13, Some(8)), (14, Some(9))]);
    assert_eq!(ranks_under_launcher(0), [(13, Some(0)), (14, Some(1))]);
}
