//! Starts the ranks, each with the variables that keep NCCL to what the stand-in can do.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use crate::{Net, Options};

/// The folder of everything that xtask builds for the tests.
fn workloads() -> PathBuf {
    env::current_exe().unwrap().ancestors().nth(2).unwrap().join("workloads")
}

pub fn library(options: &Options) -> PathBuf {
    let suite = if options.stable { "stable" } else { "unstable" };
    let library = workloads().join(format!("nccl-{suite}/libnccl.so.2"));
    assert!(library.exists(), "{} is missing: run `cargo xtask setup`", library.display());
    library
}

fn settings(options: &Options, folder: &Path) -> Vec<(&'static str, String)> {
    let path = |path: PathBuf| path.display().to_string();
    let gpus =
        Vec::from_iter((0..options.ranks_per_host()).map(|gpu| format!("0000:f{gpu:x}:00.0")));
    let mut all = vec![
        ("STAND_IN_GPUS", gpus.join(",")),
        ("NCCL_SOCKET_IFNAME", "lo".to_owned()),
        ("NCCL_RAS_ENABLE", "0".to_owned()),
        ("NCCL_PROTO", "LL,Simple".to_owned()),
        ("NCCL_ALGO", if options.tree { "Tree" } else { "Ring" }.to_owned()),
    ];
    let mut set = |pairs: &[(&'static str, &str)]| {
        all.extend(pairs.iter().map(|(name, value)| (*name, (*value).to_owned())));
    };
    if options.is_one_process() {
        set(&[("NCCL_P2P_DISABLE", "1"), ("NCCL_SHM_DISABLE", "1")]);
    }
    match options.net {
        Net::Socket | Net::Local => set(&[("NCCL_NET", "Socket"), ("NCCL_NET_PLUGIN", "none")]),
        Net::Mock => set(&[
            ("NCCL_NET", "IB"),
            ("NCCL_IB_HCA", "mock_0"),
            ("MOCK_COPIED_BYTES", &u32::MAX.to_string()),
            ("LD_LIBRARY_PATH", &path(workloads().join("mock"))),
            ("SYSFS_PATH", &path(workloads().join("mock/sys"))),
        ]),
        // Small buffers and few channels, as the guest is slow.
        Net::Rxe => set(&[
            ("NCCL_NET", "IB"),
            ("NCCL_IB_HCA", "rxe0"),
            ("NCCL_IB_GID_INDEX", "1"),
            ("NCCL_MAX_NCHANNELS", "2"),
            ("NCCL_BUFFSIZE", "262144"),
            ("NCCL_P2P_NET_CHUNKSIZE", "16384"),
        ]),
        Net::Pxn => {
            let topology = folder.join(format!("pxn-{}.xml", std::process::id()));
            fs::write(&topology, include_str!("pxn.xml")).unwrap();
            set(&[
                ("NCCL_NET", "Pretended"),
                ("NCCL_NET_PLUGIN", &path(library(options))),
                ("NCCL_TOPO_FILE", &path(topology)),
                ("STAND_IN_NICS", "nic0=0000:d0:00.0=200000,nic1=0000:d1:00.0=200000"),
                ("STAND_IN_DEVICES", &path(folder.join("devices"))),
            ]);
        }
    }
    // The caller's own settings stand, but for the libraries that cargo puts on the path.
    all.retain(|(name, _)| *name == "LD_LIBRARY_PATH" || env::var_os(name).is_none());
    all
}

pub fn all(options: &Options) -> ExitCode {
    let own_folder = env::temp_dir().join(format!("nccl-job-{}", std::process::id()));
    let folder = options.meet_in.as_ref().unwrap_or(&own_folder);
    fs::create_dir_all(folder).unwrap();
    let settings = settings(options, folder);
    let command = |ranks: &[usize]| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(env::args_os().skip(1)).envs(settings.clone());
        if options.meet_in.is_none() {
            command.arg("--meet-in").arg(folder);
        }
        command.args(ranks.iter().map(|rank| format!("--play={rank}")));
        if let [rank] = ranks {
            command.env("RANK", rank.to_string()).env("WORLD_SIZE", options.ranks.to_string());
            if options.only.is_none() {
                command
                    .env("LOCAL_RANK", rank.to_string())
                    .env("LOCAL_WORLD_SIZE", options.ranks.to_string());
            }
            command.env("NCCL_HOSTID", format!("host{}", rank / options.ranks_per_host()));
        }
        command
    };
    if let Some(rank) = options.only {
        panic!("{}", command(&[rank]).exec());
    }
    let ranks = Vec::from_iter(0..options.ranks);
    let processes = ranks.chunks(if options.is_one_process() { options.ranks } else { 1 });
    let mut children = Vec::from_iter(processes.map(|ranks| command(ranks).spawn().unwrap()));
    let mut is_well = true;
    while is_well && !children.is_empty() {
        let mut status = 0;
        let ended = unsafe { libc::wait(&mut status) };
        children.retain(|child| child.id() != ended as u32);
        is_well = status == 0;
    }
    children.iter_mut().for_each(|child| _ = child.kill());
    let _ = fs::remove_dir_all(own_folder);
    if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
