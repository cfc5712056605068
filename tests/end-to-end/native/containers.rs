//! Attaching to a job under a real container runtime, and to one whose libraries are on FUSE.

use std::fs;
use std::os::unix::process::CommandExt;

use serde_json::{Value, json};

use super::injection::assert_sees_all;
use crate::support::driver::{self, Endless};
use crate::support::{NOBODY, Scratch, succeeded};

trials! {
    a_container_is_traced_by_uprobes_and_by_the_injected_tap [x86_64, workloads, ebpf, crun],
    so_is_a_rootless_one [x86_64, workloads, ebpf, crun, user_namespaces],
    so_is_a_job_on_a_users_fuse_mount [x86_64, workloads, ebpf, fuse, user_namespaces],
}

/// Puts the job and its library in the folder `image`, where any user can read them.
fn with_image() -> Scratch {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("image")).unwrap();
    for (from, to) in [("nccl-driver", "job"), ("mock/libibverbs.so.1", "libibverbs.so.1")] {
        fs::copy(driver::file(from), scratch.path("image").join(to)).unwrap();
    }
    scratch
}

fn assert_traced_both_ways(scratch: &Scratch, job: Endless) {
    let (report, text) = scratch.record(&mut scratch.tracer(&format!("-p {} -d 1.2", job.pid())));
    assert!(report.hops.first().is_some_and(|hop| hop.timed_steps > 0), "{text}");
    fs::remove_file(scratch.path(Scratch::TRACE)).unwrap();
    assert_sees_all(scratch, job);
}

fn assert_container_is_traced(user: u32) {
    let scratch = with_image();
    let crun = |words: &str| {
        // It refuses a host with both versions of cgroups, though it is to make none.
        let script = format!(
            "umount --quiet /sys/fs/cgroup/unified
             exec setpriv --reuid {user} --regid {user} --clear-groups crun --root state --cgroup-manager disabled {words}"
        );
        let mut command = scratch.program("unshare", "--mount sh -c");
        command.arg(script).env("XDG_RUNTIME_DIR", scratch.path(""));
        command
    };
    succeeded(crun(if user == 0 { "spec" } else { "spec --rootless" }).output().unwrap());
    let mut spec: Value =
        serde_json::from_slice(&fs::read(scratch.path("config.json")).unwrap()).unwrap();
    let bound = |from: &str, to: &str| json!({"source": from, "destination": to, "type": "bind", "options": ["rbind"]});
    spec["mounts"] = json!([
        {"source": "proc", "destination": "/proc", "type": "proc"},
        {"source": "tmpfs", "destination": "/dev", "type": "tmpfs"},
        bound("/usr", "/usr"),
        bound("/lib", "/lib"),
        bound("/lib64", "/lib64"),
        bound(scratch.path("").to_str().unwrap(), "/work"),
    ]);
    spec["process"]["terminal"] = false.into();
    spec["process"]["cwd"] = "/work".into();
    spec["process"]["args"] = json!(["/work/image/job", "fragile"]);
    spec["process"]["env"] = json!(["LD_LIBRARY_PATH=/work/image"]);
    spec["linux"]["resources"] = json!({});
    // Like the runtimes' own profiles, it refuses some calls with an error.
    let refused = json!({"names": ["clone3", "ptrace", "bpf"], "action": "SCMP_ACT_ERRNO", "errnoRet": libc::ENOSYS});
    spec["linux"]["seccomp"] = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [refused]});
    fs::write(scratch.path("config.json"), spec.to_string()).unwrap();
    succeeded(scratch.program("mkdir", "rootfs").uid(user).gid(user).output().unwrap());
    assert_traced_both_ways(&scratch, Endless::start(&mut crun("run job")));
}

fn a_container_is_traced_by_uprobes_and_by_the_injected_tap() {
    assert_container_is_traced(0);
}

fn so_is_a_rootless_one() {
    assert_container_is_traced(NOBODY);
}

fn so_is_a_job_on_a_users_fuse_mount() {
    // The host's own device may be closed to other users.
    let as_root = format!(
        "mkdir -m 777 own mounted empty; mount -t tmpfs none own; mknod -m 666 own/fuse c 10 229
         mount --bind own/fuse /dev/fuse
         exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups unshare --map-root-user --mount sh -c \"$0\""
    );
    let as_user = "fuse-overlayfs -f -o lowerdir=image:empty mounted >/dev/null 2>&1 &
                   until [ -e mounted/job ]; do sleep 0.05; kill -0 $! || exit; done
                   LD_LIBRARY_PATH=mounted mounted/job fragile; code=$?; kill $!; exit $code";
    let scratch = with_image();
    let job = Endless::start(scratch.program("unshare", "--mount sh -c").args([&as_root, as_user]));
    assert_traced_both_ways(&scratch, job);
}
