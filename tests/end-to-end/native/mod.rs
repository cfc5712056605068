mod accuracy;
pub mod agent;
mod attach;
mod bench;
mod cases;
mod cluster;
mod command_line;
mod containers;
mod deploy;
mod diff;
mod doctor;
mod doctor_samples;
mod export;
mod failed_jobs;
mod files;
mod findings;
pub mod fixes;
pub mod hangs;
mod harmless;
mod hostile;
mod html;
mod injection;
mod interface;
mod late_ranks;
mod launchers;
mod model;
pub mod nccl;
pub mod other_paths;
pub mod pin;
mod placement;
mod plugin;
mod privileges;
mod ring;
mod scheduler;
mod stacks;
mod summing;
pub mod tap;
mod terminal;
mod top;
mod topo;
mod unnoticed;
mod whole_job;
mod whole_job_verdicts;

pub fn all() -> Vec<libtest_mimic::Trial> {
    let modules = [
        command_line::all,
        files::all,
        interface::all,
        terminal::all,
        export::all,
        html::all,
        doctor::all,
        doctor_samples::all,
        cases::all,
        failed_jobs::all,
        topo::all,
        ring::all,
        bench::all,
        scheduler::all,
        summing::all,
        tap::all,
        unnoticed::all,
        launchers::all,
        nccl::all,
        placement::all,
        plugin::all,
        whole_job::all,
        whole_job_verdicts::all,
        late_ranks::all,
        stacks::all,
        hangs::all,
        other_paths::all,
        accuracy::all,
        attach::all,
        injection::all,
        containers::all,
        findings::all,
        fixes::all,
        harmless::all,
        hostile::all,
        privileges::all,
        pin::all,
        top::all,
        agent::all,
        cluster::all,
        diff::all,
        model::all,
        deploy::all,
    ];
    modules.into_iter().flat_map(|all| all()).collect()
}
