"""Unpack one conda-forge package for its headers: fetch_headers.py SPEC FOLDER."""

import asyncio
import os
import sys

from rattler import Gateway, install

# Headers are the same on every platform, so this one serves them all.
PLATFORM = "linux-64"


async def fetch(spec: str, folder: str) -> None:
    found = await Gateway().query(["conda-forge"], [PLATFORM], [spec], recursive=False)
    records = [record for source in found for record in source]
    if not records:
        sys.exit(f"conda-forge has no {spec}")
    first_build = min(records, key=lambda record: (record.build_number, record.build))
    await install([first_build], folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(fetch(*sys.argv[1:]))
    # py-rattler's threads can crash an interpreter that is shutting down, after the work is done.
    os._exit(0)
