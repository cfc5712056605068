//! The CUDA device, as far as it can be tested without a GPU.

use object::{Object, ObjectSymbol};

use crate::support::bench::{AWKWARD_SIZES, COLLECTIVES, assert_exact, json, with_mock_cuda};
use crate::support::{Scratch, driver, succeeded};

trials! {
    nvrtc_compiles_the_kernels_without_a_warning [mock_cuda],
    the_kernels_give_exact_results_on_the_cpu [mock_cuda],
    the_gpus_stamps_enter_the_ledger [mock_cuda],
    a_missing_driver_or_compiler_is_explained [mock_cuda, no_cuda],
}

fn nvrtc_compiles_the_kernels_without_a_warning() {
    let scratch = Scratch::new();
    for capability in [70, 80, 90] {
        let mut command = scratch.command(&format!("-v internal cubin {capability}"));
        let output = command.env("LD_LIBRARY_PATH", driver::file("nvrtc")).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        let cubin = object::File::parse(output.stdout.as_slice()).unwrap();
        let names: Vec<_> = cubin.symbols().filter_map(|symbol| symbol.name().ok()).collect();
        assert!(
            ["run_steps", "follow_line", "tell_time"].iter().all(|kernel| names.contains(kernel))
        );
    }
}

fn the_kernels_give_exact_results_on_the_cpu() {
    let scratch = Scratch::new();
    let ways = [("p2p", "direct"), ("shm", "staged"), ("tcp", "staged")];
    for (collective, (transport, path)) in
        COLLECTIVES.iter().flat_map(|collective| ways.map(|way| (collective, way)))
    {
        let ranks = if transport == "shm" { 3 } else { 4 };
        // With one CPU every wait yields, as the mock's threads need.
        let words = format!(
            "{collective} --ranks {ranks} --transport {transport} --proxy-cpu 0 {AWKWARD_SIZES}"
        );
        let sweep = json(&mut with_mock_cuda(&scratch, &words));
        assert_exact(&sweep, transport, ranks);
        assert!(sweep["gpu_path"] == path && sweep["seats"][1]["gpu"] == 1, "{sweep}");
    }
}

fn the_gpus_stamps_enter_the_ledger() {
    let scratch = Scratch::new();
    let words = format!(
        "all-reduce --ranks 3 --gpu 0 --proxy-cpu 0 -b 3K -n 20 -w 0 -o {}",
        Scratch::TRACE
    );
    let text = succeeded(with_mock_cuda(&scratch, &words).output().unwrap());
    for part in ["p2p · cuda", "GPU to GPU", "rank 2: ", "launch", "The GPU's clock is within"] {
        assert!(text.contains(part), "{text}");
    }
    let report = scratch.report_with("--steps");
    assert_eq!(report.counts(), [("one-way", 80, 80 * 1024); 3]);
    // The mock's timer is decades away from the host's clock.
    assert!(
        report
            .steps
            .iter()
            .all(|step| step.phases.contains_key("handoff")
                && step.alpha_ns.unwrap() < 5_000_000_000)
    );
    assert!(
        ["pickup", "handoff"]
            .iter()
            .all(|phase| report.steps.iter().any(|step| step.phase(phase) > 0))
    );
}

fn a_missing_driver_or_compiler_is_explained() {
    let scratch = Scratch::new();
    for (libraries, explanation) in
        [("nvrtc", "needs NVIDIA's driver"), ("cuda", "cannot load libnvrtc")]
    {
        let mut command = scratch.command("bench all-reduce --device cuda");
        let output = command.env("LD_LIBRARY_PATH", driver::file(libraries)).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(1)
                && said.contains(explanation)
                && said.lines().count() == 1,
            "{said}"
        );
    }
}
