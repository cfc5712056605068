#!/usr/bin/env bash
# Cargo hashes the checkout's path into every symbol, and the eBPF objects must not depend on it.
exec "${@/#metadata=*/metadata=commprobe}"
