//! Names as their programmers wrote them.

use cpp_demangle::DemangleOptions;

use crate::MAX_NAME_CHARS;

/// A longer one could demangle to any length.
const MAX_MANGLED_BYTES: usize = 1024;

/// Without its parameters, and without what a compiler adds to the parts that it makes of it.
pub fn function(mangled: &[u8]) -> String {
    let name = String::from_utf8_lossy(&mangled[..mangled.len().min(MAX_MANGLED_BYTES)]);
    let of_cpp = |name: &str| {
        let options = DemangleOptions::new().no_params().no_return_type();
        cpp_demangle::Symbol::new(name).ok()?.demangle_with_options(&options).ok()
    };
    let whole = name.split(['.', '@']).next().unwrap_or_default();
    let plain = match rustc_demangle::try_demangle(&name) {
        Ok(of_rust) => format!("{of_rust:#}"),
        Err(_)
            if whole.starts_with("_Z")
                && let Some(of_cpp) = of_cpp(whole) =>
        {
            of_cpp
        }
        Err(_) => whole.to_owned(),
    };
    plain.chars().take(MAX_NAME_CHARS).collect()
}

/// Of a long one, its end.
pub fn file(path: &str) -> String {
    path.chars().skip(path.chars().count().saturating_sub(MAX_NAME_CHARS)).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_lose_their_mangling() {
        for (mangled, plain) in [
            ("_ZN4gloo9allreduceERKNS_16AllreduceOptionsE.cold", "gloo::allreduce"),
            ("_ZN8nccl_job4plan4doze17h0123456789abcdefE", "nccl_job::plan::doze"),
            ("clock_nanosleep@@GLIBC_2.17", "clock_nanosleep"),
            ("f", "f"),
        ] {
            assert_eq!(super::function(mangled.as_bytes()), plain);
        }
    }
}
