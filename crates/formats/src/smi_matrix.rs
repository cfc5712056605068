//! The matrix that `nvidia-smi topo -m` and `-mp` print, wherever it stands in a text.
//!
//! Pasting ruins its columns, so it is read as words.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use commprobe_topology::cpu_list::CpuSet;
use commprobe_topology::{
    Class, Device, Gpu, LinkEnd, MAX_DEVICES, Nic, NumaNode, Origin, Topology,
};

use regex_lite::Regex;

use crate::pattern;

const MAX_MATRICES: usize = 1024;

/// A line's number, and its words.
type Line<'a> = (usize, Vec<&'a str>);

/// Markdown's marks are no words.
fn words(line: &str) -> Vec<&str> {
    let words = line.split([' ', '|']).map(|word| word.trim_matches(['*', '`', '"']));
    words
        .filter(|word| !word.chars().all(|c| matches!(c, '>' | '-' | ':')))
        .flat_map(unfused)
        .collect()
}

/// A terminal loses the tab at its edge. Cells and names then run together, and split in only one way.
fn unfused(word: &str) -> Vec<&str> {
    static PART: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"(?:NV|GPU|NIC)\d+|SYS|NODE|PHB|PXB|PIX|X|CPU|NUMA|\d[\d,-]*$"));
    let may_be_fused =
        (4..32).contains(&word.len()) && word.starts_with(char::is_uppercase) && !is_cell(word);
    let parts = Vec::from_iter(
        may_be_fused.then(|| PART.find_iter(word)).into_iter().flatten().map(|it| it.as_str()),
    );
    if parts.concat() == word { parts } else { vec![word] }
}

fn gpu_index(word: &str) -> Option<u32> {
    word.strip_prefix("GPU")?.parse().ok()
}

fn is_cell(word: &str) -> bool {
    word == "X" || Class::parse(word).is_some()
}

struct Header<'a> {
    line: usize,
    devices: Vec<&'a str>,
    /// How many of the CPU affinity, the NUMA affinity and the GPU's own NUMA id follow.
    trailing_columns: usize,
}

impl<'a> Header<'a> {
    /// Anything may stand before the first GPU, such as a prompt or a logger's prefix.
    fn read((line, words): &Line<'a>) -> Option<Self> {
        let columns = &words[words.iter().position(|word| gpu_index(word).is_some())?..];
        let is_title = |word: &&str| ["CPU", "NUMA", "GPU", "Affinity", "ID"].contains(word);
        let (devices, titles) =
            columns.split_at(columns.iter().position(is_title).unwrap_or(columns.len()));
        let is_name = |word: &&str| {
            !is_cell(word)
                && word.contains(|c: char| c.is_ascii_digit())
                && !word.contains([':', ','])
        };
        let trailing_columns =
            titles.iter().filter(|word| ["Affinity", "ID"].contains(word)).count();
        let is_header = devices.iter().all(is_name)
            && titles.iter().all(is_title)
            && (devices.len() > 1 || trailing_columns > 0);
        is_header.then(|| Self { line: *line, devices: devices.to_vec(), trailing_columns })
    }
}

/// The words of a row after its name, if this line starts that row.
fn row_of<'a>(name: &str, words: &[&'a str]) -> Option<Vec<&'a str>> {
    let at = words.windows(2).position(|pair| pair[0] == name && is_cell(pair[1]))?;
    Some(words[at + 1..].to_vec())
}

/// Whether a line can be the rest of a row that a narrow terminal wrapped.
fn continues_row(words: &[&str]) -> bool {
    words.iter().all(|word| is_cell(word) || *word == "N/A" || CpuSet::from_list(word).is_some())
}

/// Absent if the text holds no matrix.
pub fn read(text: &str) -> Option<Result<Topology>> {
    let lines = text.lines().zip(1..).map(|(line, number)| (number, words(line)));
    let lines: Vec<Line> = lines.filter(|line| !line.1.is_empty()).collect();
    // The first row of a matrix has its X first.
    let starts_rows =
        |line: &Line| line.1.windows(2).any(|pair| gpu_index(pair[0]).is_some() && pair[1] == "X");
    let starts = (0..lines.len()).filter(|at| starts_rows(&lines[*at])).take(MAX_MATRICES);
    let bounds = Vec::from_iter(starts.chain([lines.len()]));
    let mut all = bounds.windows(2).map(|pair| (pair[0], read_at(&lines[..pair[1]], pair[0])));
    Some(all.next()?.1.and_then(|first| {
        // Reports often have it twice, as `-m` and as `-mp`. Two hosts would be a guess.
        match all.find(|(_, other)| other.as_ref().is_ok_and(|other| !is_same_host(&first, other)))
        {
            Some((start, _)) => bail!(
                "line {}: a matrix of another host begins. Give each host a file of its own",
                lines[start].0
            ),
            None => Ok(first),
        }
    }))
}

fn is_same_host(a: &Topology, b: &Topology) -> bool {
    let nic_classes = |host: &Topology| {
        let pairs = host
            .gpus
            .iter()
            .flat_map(|gpu| host.nics.iter().map(|nic| host.path(&gpu.device, &nic.device).class));
        pairs.collect::<Vec<_>>()
    };
    a.gpus.len() == b.gpus.len() && nic_classes(a) == nic_classes(b)
}

fn read_at(lines: &[Line], start: usize) -> Result<Topology> {
    // A wrapped header is joined again.
    let header = (start.saturating_sub(4)..start).rev().filter_map(|first| {
        let words = lines[first..start].iter().flat_map(|line| line.1.iter().copied()).collect();
        Header::read(&(lines[first].0, words))
    });
    let header =
        header.into_iter().find(|header| row_of(header.devices[0], &lines[start].1).is_some());
    let Some(header) = header else {
        bail!(
            "line {}: this row has no header above it. Give the matrix from its first line",
            lines[start].0
        );
    };
    ensure!(
        header.devices.len() <= MAX_DEVICES,
        "line {}: it has more than {MAX_DEVICES} devices",
        header.line
    );
    let mut rows: Vec<Line> = Vec::new();
    let mut rest = lines[start..].iter().peekable();
    for name in &header.devices {
        let found = rest.find_map(|line| Some((line.0, row_of(name, &line.1)?)));
        let Some((number, mut cells)) = found else {
            let last = rows.last().map_or(header.line, |row| row.0);
            bail!("line {last}: no row for {name} follows. Give the whole matrix");
        };
        let expected =
            header.devices.len() + gpu_index(name).map_or(0, |_| header.trailing_columns);
        while let Some(line) = rest.next_if(|line| cells.len() < expected && continues_row(&line.1))
        {
            cells.extend(&line.1);
        }
        rows.push((number, cells));
    }
    let legend = rest.take(2 * MAX_DEVICES).filter_map(|line| match line.1[..] {
        [.., label, name] => Some((label.strip_suffix(':')?, name)),
        _ => None,
    });
    let mut names = BTreeMap::new();
    legend
        .filter(|pair| pair.0.starts_with("NIC"))
        .for_each(|(label, name)| _ = names.entry(label).or_insert(name));
    build(&header, &rows, &names)
}

fn classes(header: &Header, position: usize, (line, cells): &Line) -> Result<Vec<Option<Class>>> {
    let (name, count) = (header.devices[position], header.devices.len());
    let found = cells.iter().take_while(|cell| is_cell(cell)).count();
    if let Some(word) = cells.get(found).filter(|word| found < count && !continues_row(&[word])) {
        bail!(
            "line {line}: \"{word:.20}\" in the row of {name} is no class of path. Paste the matrix again"
        );
    }
    ensure!(
        found == count,
        "line {line}: the row of {name} has {found} cells for {count} columns. Paste the matrix again"
    );
    let is_diagonal = cells[..count]
        .iter()
        .enumerate()
        .all(|(column, cell)| (*cell == "X") == (column == position));
    ensure!(
        is_diagonal,
        "line {line}: the X of {name} is not in its own column. Paste the matrix again"
    );
    Ok(cells[..count].iter().map(|cell| Class::parse(cell)).collect())
}

fn build(header: &Header, rows: &[Line], legend: &BTreeMap<&str, &str>) -> Result<Topology> {
    let matrix = rows.iter().enumerate().map(|(position, row)| classes(header, position, row));
    let matrix = matrix.collect::<Result<Vec<_>>>()?;
    let names: Vec<_> =
        header.devices.iter().map(|label| *legend.get(label).unwrap_or(label)).collect();
    let mut topology = Topology { origin: Origin::NvidiaSmi, ..Topology::default() };
    for (position, ((line, cells), name)) in rows.iter().zip(&names).enumerate() {
        if let Some(other) =
            (0..position).find(|other| matrix[position][*other] != matrix[*other][position])
        {
            bail!(
                "line {line}: {name} and {} disagree about the path between them. Paste the matrix again",
                names[other]
            );
        }
        let paths = names
            .iter()
            .zip(&matrix[position])
            .filter_map(|(to, class)| Some(((*to).to_owned(), (*class)?)));
        let is_new = topology.stated.insert((*name).to_owned(), paths.collect()).is_none();
        ensure!(is_new, "line {line}: {name} appears twice");
        match gpu_index(name) {
            Some(index) => topology.gpus.push(gpu(
                index,
                &cells[names.len()..],
                header.trailing_columns,
                *line,
            )?),
            None => topology.nics.push(Nic {
                device: Device { name: (*name).to_owned(), ..Device::default() },
                is_rdma: Some(true),
                ..Nic::default()
            }),
        }
    }
    add_links_and_nodes(&mut topology);
    Ok(topology)
}

fn gpu(index: u32, trailing: &[&str], columns: usize, line: usize) -> Result<Gpu> {
    // nvidia-smi leaves what it does not know blank, and then no value's column is certain.
    let has_blanks = trailing.len() < columns && trailing.last() == Some(&"N/A");
    let trailing = if has_blanks { &[] } else { trailing };
    ensure!(
        trailing.is_empty() || trailing.len() >= columns,
        "line {line}: the row of GPU{index} is cut short. Paste the matrix again"
    );
    let value = |column: usize| {
        trailing.get(column).copied().filter(|word| column < columns && *word != "N/A")
    };
    let cpus = value(0)
        .filter(|list| !is_cut(list))
        .map(|list| CpuSet::from_list(list).ok_or(list))
        .transpose();
    let cpus = cpus.map_err(|list| {
        anyhow::anyhow!("line {line}: \"{list:.20}\" is no list of CPUs. Paste the matrix again")
    })?;
    let memory_node = value(2).and_then(|node| node.parse().ok());
    // Where GPUs' memories are nodes, those follow the CPUs' node. Any other list leaves no one node.
    let nodes =
        value(1).and_then(CpuSet::from_list).filter(|all| all.len() == 1 || memory_node.is_some());
    let numa_node = nodes.and_then(|all| all.iter().next()).map(u32::from);
    Ok(Gpu { memory_node, ..Gpu::numbered(index, Device { numa_node, cpus, ..Device::default() }) })
}

/// Where CPUs alternate between sockets, nvidia-smi prints only as many as fit its column.
fn is_cut(list: &str) -> bool {
    (12..=14).contains(&list.len()) && list.chars().all(|c| c.is_ascii_digit() || c == ',')
}

fn add_links_and_nodes(topology: &mut Topology) {
    let Topology { gpus, nics, nodes, stated, .. } = topology;
    for gpu in gpus.iter_mut() {
        for (to, class) in stated.get(&gpu.device.name).into_iter().flatten() {
            if let (Some(index), Class::Linked(fabric, count)) = (gpu_index(to), *class) {
                gpu.add_links(fabric, LinkEnd::Gpu(index), count);
            }
        }
        if let Some(id) = gpu.device.numa_node.filter(|id| nodes.iter().all(|node| node.id != *id))
        {
            nodes.push(NumaNode { id, cpus: gpu.device.cpus.clone() });
        }
    }
    nodes.sort_by_key(|node| node.id);
    // A NIC is on the node of any GPU that it reaches without crossing to another.
    for nic in nics {
        let class = |gpu: &Gpu| stated.get(&gpu.device.name)?.get(&nic.device.name).copied();
        if let Some(near) =
            gpus.iter().find(|gpu| class(gpu).is_some_and(|class| class < Class::Sys))
        {
            (nic.device.numa_node, nic.device.cpus) =
                (near.device.numa_node, near.device.cpus.clone());
        }
    }
}
