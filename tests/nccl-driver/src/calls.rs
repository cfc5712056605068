//! Bare verbs calls on the mock's null device.

use std::hint::black_box;
use std::mem::transmute;
use std::os::unix::process::CommandExt;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use commprobe_abi::Plain;
use commprobe_abi::verbs::{
    self, Address, Context, QpAttr, QpInitAttrEx, RecvWr, SendWrHead, Sge, Wc,
};
use libloading::Library;

use crate::{end_of_input, median};

#[derive(clap::Subcommand)]
pub enum Job {
    /// Make this many transfers of 8 bytes
    Count { transfers: u32 },
    /// Make 100 transfers in each of five ways: plainly, after fork, after dlclose, on a thread, after exec. The forked child makes 7 more on its parent's queue pair
    Lifecycle,
    /// Make one transfer on each of ten queue pairs of each of this many threads, which all live at once
    Crowd { threads: usize },
    /// Fork this many children at once, which each make ten transfers
    Storm { children: u32 },
    /// Fork this many children in turn, which each connect and make ten transfers, and print the nanoseconds
    Children { children: u32 },
    /// Make 100 transfers on one queue pair in a parent, and meanwhile in a child that no fork handler ran in
    BareFork,
    /// Make one transfer on each of this many threads in turn
    Threads { threads: u32 },
    /// Connect and destroy this many queue pairs of one CQ, each for one transfer, or until standard input ends
    Churn { queue_pairs: Option<u32> },
    /// Connect, and once the file `go` exists, exec a flood
    Exec,
    /// End the main thread, and then exit with 7 from another
    Outlive,
    /// Connect a queue pair and never use it, until standard input ends
    Bypass,
    /// Load libibverbs, and connect and transfer only once the file `go` exists
    Late,
    /// Print the nanoseconds of a post, of a poll that finds a completion, and of an empty poll
    Time,
    /// Print where the device's functions are in its file
    Offsets,
    /// Make transfers until standard input ends
    Flood {
        /// Transfers a second
        #[arg(long)]
        rate: f64,
        /// Gigabytes to keep resident
        #[arg(long, default_value_t = 0)]
        resident: usize,
    },
    /// Make a transfer after each pause, until standard input ends
    Steady {
        #[arg(value_parser = humantime::parse_duration)]
        pause: Duration,
        /// Megabytes of small objects to allocate
        #[arg(long, default_value_t = 0)]
        heap: usize,
    },
    /// Make transfers until standard input ends, and then one that fails
    Fail,
    /// Do the same work without and with transfers, in turn, and print the nanoseconds of each every 100 ms
    Work,
}

pub struct Connection {
    context: *const Context,
    cq: Address,
    qp: Address,
    buffer: Box<Sge>,
    _library: Library,
}

impl Connection {
    pub fn open() -> Self {
        Self::on(None)
    }

    fn destroy(self) {
        unsafe { self._library.get::<extern "C" fn(Address)>("ibv_destroy_qp") }.unwrap()(self.qp);
    }

    fn on(neighbour: Option<&Self>) -> Self {
        unsafe {
            let library = Library::new("libibverbs.so.1").unwrap();
            let call = |name: &str, a: u64, b: u64, c: u64| {
                library.get::<extern "C" fn(u64, u64, u64) -> u64>(name).unwrap()(a, b, c)
            };
            let device = *(call("ibv_get_device_list", 0, 0, 0) as *const Address).add(2);
            let context = neighbour
                .map_or_else(|| call("ibv_open_device", device, 0, 0), |it| it.context as u64);
            let cq = neighbour.map_or_else(|| call("ibv_create_cq", context, 0, 0), |it| it.cq);
            let attributes = QpInitAttrEx {
                send_cq: cq,
                recv_cq: cq,
                qp_type: verbs::QPT_RC,
                ..Plain::zeroed()
            };
            let qp = call(
                "ibv_create_qp",
                call("ibv_alloc_pd", context, 0, 0),
                &raw const attributes as u64,
                0,
            );
            let attributes = QpAttr { qp_state: verbs::QPS_RTR, dest_qp_num: 9, ..Plain::zeroed() };
            call(
                "ibv_modify_qp",
                qp,
                &raw const attributes as u64,
                (verbs::QP_STATE | verbs::QP_DEST_QPN).into(),
            );
            let buffer = Box::new(Sge { length: 8, ..Plain::zeroed() });
            Self { context: context as *const Context, cq, qp, buffer, _library: library }
        }
    }

    #[inline(always)]
    fn post(&self) {
        self.send(&self.buffer, verbs::WR_RDMA_WRITE, verbs::SEND_SIGNALED);
    }

    #[inline(always)]
    pub fn send(&self, buffer: &Sge, opcode: u32, send_flags: u32) {
        let sg_list = &raw const *buffer as Address;
        let request = SendWrHead { sg_list, num_sge: 1, opcode, send_flags, ..Plain::zeroed() };
        self.request(unsafe { (*self.context).post_send }, &request);
    }

    #[inline(always)]
    pub fn expect(&self) {
        self.request(unsafe { (*self.context).post_recv }, &RecvWr::zeroed());
    }

    #[inline(always)]
    fn request<T>(&self, function: Address, request: &T) {
        let post =
            unsafe { transmute::<Address, extern "C" fn(Address, &T, &mut u64) -> i32>(function) };
        assert_eq!(post(self.qp, request, &mut 0), 0);
    }

    #[inline(always)]
    pub fn poll(&self, expected: i32) {
        let poll = unsafe {
            transmute::<Address, extern "C" fn(Address, i32, &mut [Wc; 2]) -> i32>(
                (*self.context).poll_cq,
            )
        };
        assert_eq!(poll(self.cq, 2, &mut Plain::zeroed()), expected);
    }

    pub fn transfer(&self, count: u32) {
        for _ in 0..count {
            self.post();
            self.poll(1);
        }
    }
}

fn lifecycle() {
    let first = Connection::open();
    first.transfer(100);
    match unsafe { libc::fork() } {
        0 => {
            first.transfer(7);
            Connection::open().transfer(100);
            unsafe { libc::_exit(0) };
        }
        child => assert_eq!(unsafe { libc::waitpid(child, &mut 0, 0) }, child),
    }
    drop(first);
    Connection::open().transfer(100);
    std::thread::spawn(|| Connection::open().transfer(100)).join().unwrap();
    exec("calls count 100");
}

fn exec(words: &str) -> ! {
    let mut itself = std::process::Command::new(std::env::current_exe().unwrap());
    panic!("{}", itself.args(words.split(' ')).exec());
}

fn await_go() {
    while !std::path::Path::new("go").exists() {
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Prints the kilobytes of shared memory that it has resident.
fn crowd(threads: usize) {
    let all_done = std::sync::Barrier::new(threads);
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                (0..10).for_each(|_| Connection::open().transfer(1));
                all_done.wait();
            });
        }
    });
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    println!(
        "{}",
        status.split_whitespace().skip_while(|word| *word != "RssShmem:").nth(1).unwrap()
    );
}

fn storm(children: u32) {
    for _ in 0..children {
        if unsafe { libc::fork() } == 0 {
            Connection::open().transfer(10);
            unsafe { libc::_exit(0) };
        }
    }
    for mut status in (0..children).map(|_| -1) {
        assert!(unsafe { libc::wait(&mut status) } > 0 && status == 0);
    }
}

fn in_child(fork: impl FnOnce() -> i32, child: impl FnOnce(), parent: impl FnOnce()) {
    if fork() == 0 {
        child();
        unsafe { libc::_exit(0) };
    }
    parent();
    let mut status = -1;
    assert!(unsafe { libc::wait(&mut status) } > 0 && status == 0);
}

fn children(count: u32) {
    let (_library, start) = (unsafe { Library::new("libibverbs.so.1") }.unwrap(), Instant::now());
    (0..count).for_each(|_| {
        in_child(|| unsafe { libc::fork() }, || Connection::open().transfer(10), || ())
    });
    println!("{}", start.elapsed().as_nanos());
}

fn churn(count: Option<u32>) {
    let (first, ended) = (Connection::open(), count.is_none().then(end_of_input));
    println!("ready");
    for number in 1..count.unwrap_or(u32::MAX) {
        let link = Connection::on(Some(&first));
        link.transfer(1);
        link.destroy();
        if ended.is_some_and(|ended| ended.load(Ordering::Relaxed)) {
            break;
        } else if number % if ended.is_some() { 1 } else { 100 } == 0 {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Batches are short and spaced out, so that a recorder keeps up and noise misses most of them.
fn time(link: &Connection) {
    const CALLS: u32 = 2000;
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..100 {
        std::thread::sleep(Duration::from_millis(2));
        let mut laps = times.iter_mut();
        let mut lap = |start: Instant| {
            laps.next().unwrap().push(start.elapsed().as_nanos() as f64 / f64::from(CALLS))
        };
        let start = Instant::now();
        (0..CALLS).for_each(|_| link.post());
        lap(start);
        for expected in [1, 0] {
            let start = Instant::now();
            (0..CALLS).for_each(|_| link.poll(expected));
            lap(start);
        }
    }
    println!("{}", times.map(|times| median(times).to_string()).join(" "));
}

fn offsets(link: &Connection) {
    let context = unsafe { *link.context };
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let code =
        maps.lines().find(|line| line.contains("libibverbs") && line.contains("r-xp")).unwrap();
    let fields: Vec<_> =
        code.split(['-', ' ']).filter_map(|field| u64::from_str_radix(field, 16).ok()).collect();
    let [post, poll] =
        [context.post_send, context.poll_cq].map(|address| address - fields[0] + fields[2]);
    println!("{post} {poll}");
}

pub fn run(job: Job) {
    let ready = || {
        let (link, ended) = (Connection::open(), end_of_input());
        println!("ready");
        (link, || !ended.load(Ordering::Relaxed))
    };
    match job {
        Job::Count { transfers } => Connection::open().transfer(transfers),
        Job::Lifecycle => lifecycle(),
        Job::Crowd { threads } => crowd(threads),
        Job::Storm { children } => storm(children),
        Job::Children { children: count } => children(count),
        Job::BareFork => {
            let link = Connection::open();
            let fork =
                || unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) } as i32;
            in_child(fork, || link.transfer(100), || link.transfer(100));
        }
        Job::Threads { threads } => {
            let link = Connection::open();
            let address = &raw const link as usize;
            let transfer = move || unsafe { &*(address as *const Connection) }.transfer(1);
            (0..threads).for_each(|_| std::thread::spawn(transfer).join().unwrap());
        }
        Job::Churn { queue_pairs } => churn(queue_pairs),
        Job::Exec => {
            let _link = Connection::open();
            println!("ready");
            await_go();
            exec("calls flood --rate 20000");
        }
        Job::Outlive => {
            std::thread::spawn(|| {
                std::thread::sleep(Duration::from_millis(100));
                std::process::exit(7);
            });
            unsafe { libc::syscall(libc::SYS_exit, 0) };
        }
        Job::Late => {
            let _library = unsafe { Library::new("libibverbs.so.1") }.unwrap();
            println!("ready");
            await_go();
            run(Job::Flood { rate: 20_000.0, resident: 0 });
        }
        Job::Time => time(&Connection::open()),
        Job::Offsets => offsets(&Connection::open()),
        Job::Bypass => {
            let (_link, goes_on) = ready();
            while goes_on() {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Job::Flood { rate, resident } => {
            let tensors: Vec<_> = (0..resident * 4).map(|_| vec![1u8; 250_000_000]).collect();
            let ((link, goes_on), start, mut done) = (ready(), Instant::now(), 0.0);
            while goes_on() {
                if done < start.elapsed().as_secs_f64() * rate {
                    link.transfer(50);
                    done += 50.0;
                }
            }
            println!("{}", black_box((done, tensors)).0);
        }
        Job::Steady { pause, heap } => {
            let objects = Vec::from_iter((0..heap * 16).map(|_| vec![1u8; 1 << 16]));
            let (link, goes_on) = ready();
            while goes_on() {
                link.transfer(1);
                std::thread::sleep(pause);
            }
            black_box(objects);
        }
        Job::Fail => {
            let (link, goes_on) = ready();
            while goes_on() {
                link.transfer(1);
                std::thread::sleep(Duration::from_millis(1));
            }
            link.send(&link.buffer, u32::MAX, verbs::SEND_SIGNALED);
            link.poll(1);
        }
        Job::Work => {
            let (link, goes_on) = ready();
            while goes_on() {
                let mut spent = [Duration::ZERO; 2];
                while spent[0] + spent[1] < Duration::from_millis(100) {
                    (0..)
                        .zip(&mut spent)
                        .for_each(|(transfers, spent)| *spent += work(&link, transfers));
                }
                println!("{} {}", spent[0].as_nanos(), spent[1].as_nanos());
            }
        }
    }
}

fn work(link: &Connection, transfers: u32) -> Duration {
    let start = Instant::now();
    for _ in 0..20 {
        link.transfer(transfers);
        black_box((0..1000).fold(1u64, |state, _| black_box(state).wrapping_mul(3)));
    }
    start.elapsed()
}
