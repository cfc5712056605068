//! The guest's own topology.

use std::path::Path;

use crate::support::topo::{assert_agrees_with_hwloc, lines};

trials! {
    the_guest_agrees_with_hwloc [lab, hwloc],
}

fn the_guest_agrees_with_hwloc() {
    let guest = assert_agrees_with_hwloc(Path::new("/"));
    assert_eq!(lines(&guest["topology"]["nodes"], "id cpus"), ["0 0-1", "1 2-3"]);
    assert_eq!(lines(&guest["nics"], "name numa_node cpus is_software"), ["rxe0 0 0-1 true"]);
    assert_eq!(lines(&guest["topology"]["other_interfaces"], "numa_node cpus"), ["1 2-3"]);
    assert_eq!(
        lines(&guest["topology"]["pci"], "class").iter().filter(|class| *class == "394240").count(),
        2
    );
}
