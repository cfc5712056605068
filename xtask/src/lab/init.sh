#!/busybox sh
# shellcheck shell=dash
# The lab guest's first process. It makes the host's root its own, then runs the job there.
set -eu

if [ ! -e /sys/kernel ]; then
    /busybox mkdir -p /bin /host
    /busybox --install -s /bin
    export PATH=/bin
    for module in /*.ko; do insmod "$module"; done
    shared=
    # shellcheck source=/dev/null
    . /settings

    options=trans=virtio,version=9p2000.L,msize=512000
    mount -t 9p -o "$options,ro,cache=loose" root /host
    mount -t proc proc /host/proc
    mount -t sysfs sysfs /host/sys
    mount -t cgroup2 cgroup2 /host/sys/fs/cgroup
    mount -t devtmpfs devtmpfs /host/dev
    mkdir /host/dev/shm /host/dev/pts
    ln -s /proc/self/fd /host/dev/fd
    mount -t devpts devpts /host/dev/pts
    for folder in dev/shm run var/tmp; do mount -t tmpfs tmpfs "/host/$folder"; done
    # A checkout under /tmp must stay in view.
    case $shared in /tmp/*) ;; *) mount -t tmpfs tmpfs /host/tmp ;; esac
    mount -t 9p -o "$options,cache=mmap" shared "/host$shared"
    cp /busybox /init /job /host/run
    # Unlike chroot, this lets the job create namespaces.
    exec switch_root /host /run/busybox sh /run/init
fi

export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/var/tmp TMPDIR=/var/tmp
if [ "${guests:?}" = 1 ]; then /run/busybox hostname lab; else /run/busybox hostname "lab${guest:?}"; fi
/run/busybox ip link set lo up
# Interface numbers follow no order, so each NIC is known by its NUMA node.
for interface in /sys/class/net/eth*; do
    name=${interface##*/}
    read -r node <"$interface/device/../numa_node"
    /run/busybox ip address add "10.77.$node.$guest/24" dev "$name"
    /run/busybox ip link set "$name" up
    # Two Soft-RoCE devices of one guest cannot reach each other.
    if [ "$node" = 0 ] || [ "$guests" = 2 ]; then rdma link add "rxe$node" type rxe netdev "$name"; fi
done

bash /run/job <>/dev/hvc0 >&0 2>&0 || true
/run/busybox sync
/run/busybox poweroff -f
