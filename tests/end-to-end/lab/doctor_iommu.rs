//! `doctor` in the guest that has an IOMMU, for which the kernel also turns ACS on.

use crate::support::Scratch;
use crate::support::doctor::Examination;

trials! {
    acs_and_translation_are_found_and_the_fix_ends_the_redirection [lab],
}

fn acs_and_translation_are_found_and_the_fix_ends_the_redirection() {
    let scratch = Scratch::new();
    let as_user = Examination::of(&mut scratch.unprivileged("doctor"));
    assert_eq!(as_user.finding("iommu-translation").unwrap()["device"], "rxe0");
    assert!(as_user.skipped("acs-redirect") && as_user.finding("acs-redirect").is_none());

    let as_root = Examination::of(&mut scratch.command("doctor"));
    assert_eq!(as_root.code, Some(0));
    let fix = as_root.finding("acs-redirect").unwrap()["fix"].as_str().unwrap();
    assert!(fix.contains("for port in 0000:40:00.0;"), "{fix}");
    let command = fix.split('`').nth(1).unwrap().replace("sudo ", "");
    assert!(scratch.program("sh", "-c").arg(command).status().unwrap().success());
    let fixed = Examination::of(&mut scratch.command("doctor"));
    assert!(fixed.finding("acs-redirect").is_none() && !fixed.skipped("acs-redirect"));
    assert!(fixed.finding("iommu-translation").is_some());
}
