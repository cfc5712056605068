"""Runs PyTorch's own analyser on a folder of Gloo's pickled dumps."""

import sys

from torch.distributed.flight_recorder.components.builder import build_db
from torch.distributed.flight_recorder.components.config_manager import JobConfig
from torch.distributed.flight_recorder.components.loader import read_dir

arguments = JobConfig().parse_args([sys.argv[1]])
dumps, version = read_dir(arguments)
for dump in dumps.values():
    # Gloo lists its group's ranks without a name, and the analyser fails on that.
    if unnamed := dump["pg_config"].pop("", None):
        dump["pg_config"]["0"] = unnamed | {"name": "0", "desc": "default_pg"}
build_db(dict(sorted(dumps.items())), arguments, version)
