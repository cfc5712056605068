//! A Slurm cluster of this one host. It checks nobody's identity, so it has a network of its own.

use std::fs;
use std::os::unix::fs::symlink;

use super::{Background, Scratch, driver, succeeded, wait_for};

pub struct Slurm {
    /// Lines for a shell, after which its `srun` is this cluster's.
    pub setting: String,
    _daemons: Background,
    _folder: Scratch,
}

impl Slurm {
    pub fn start() -> Self {
        let (scratch, packages) = (Scratch::new(), driver::file("slurm"));
        let libraries = format!("usr/lib/{}-linux-gnu/slurm-wlm", std::env::consts::ARCH);
        let plugins = packages.join("slurm-wlm-basic-plugins").join(libraries);
        symlink(&packages, scratch.path("slurm")).unwrap();
        let (folder, plugins) = (scratch.path(""), plugins.display());
        let folder = folder.display();
        let variables = format!(
            "export SLURM_CONF={folder}slurm.conf LD_LIBRARY_PATH=$LD_LIBRARY_PATH:{plugins}"
        );
        let slurmd = "slurm/slurmd/usr/sbin/slurmd-wlm";
        let hardware =
            succeeded(scratch.shell(&format!("{variables}; {slurmd} -C")).output().unwrap());
        let hardware = hardware.lines().next().unwrap().split_once(' ').unwrap().1;
        let configuration = format!(
            "ClusterName=test\nSlurmctldHost=localhost\nSlurmUser=root\nPluginDir={plugins}\n\
             AuthType=auth/none\nCredType=cred/none\nMessageTimeout=60\n\
             StateSaveLocation={folder}\nSlurmdSpoolDir={folder}\n\
             SlurmctldPidFile={folder}slurmctld.pid\nSlurmdPidFile={folder}slurmd.pid\n\
             ProctrackType=proctrack/pgid\nTaskPlugin=task/affinity\n\
             SelectType=select/cons_tres\nSelectTypeParameters=CR_Core\n\
             NodeName=localhost {hardware}\nPartitionName=all Nodes=ALL Default=YES\n"
        );
        fs::write(scratch.path("slurm.conf"), configuration).unwrap();
        // Slurm resolves no name on a host whose only address is 127.0.0.1.
        let script = format!(
            "ip link set lo up; ip address add 127.0.0.2/8 dev lo; {variables}; touch up
             slurm/slurmctld/usr/sbin/slurmctld-wlm -D &
             {slurmd} -D -N localhost -d {folder}slurm/slurmd/usr/sbin/slurmstepd-wlm"
        );
        // Soft-RoCE works only in the host's own network, and a guest has no other users.
        let apart = if super::needs::lab().is_ok() { "" } else { "--net" };
        let daemons =
            Background::start(scratch.program("unshare", &format!("{apart} sh -c")).arg(script));
        wait_for("Slurm's network", || scratch.path("up").exists().then_some(()));
        let srun =
            format!("nsenter -n -t {} {folder}slurm/slurm-client/usr/bin/srun", daemons.pid());
        let setting = format!("{variables}; srun() {{ {srun} \"$@\"; }}");
        Self { setting, _daemons: daemons, _folder: scratch }
    }
}
