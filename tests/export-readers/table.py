"""Runs queries in DuckDB on a Parquet or CSV export, named `steps`. Prints each one's rows."""

import json
import sys
from typing import Any

import duckdb


def rows(database: duckdb.DuckDBPyConnection, query: str) -> list[dict[str, Any]]:
    result = database.sql(query)
    return [dict(zip(result.columns, row, strict=True)) for row in result.fetchall()]


def main(path: str, *queries: str) -> None:
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    if path.endswith(".csv"):
        # Left to itself, DuckDB reads a hexadecimal id as a number.
        database.read_csv(path, dtype={"nccl_communicator": "text"}).to_table("steps")
    else:
        database.read_parquet(path).create_view("steps")
    json.dump([rows(database, query) for query in queries], sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
