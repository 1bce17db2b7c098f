"""Installs micromamba from conda-forge into the folder `micromamba`, with py-rattler."""

import asyncio
import os
import sys

from rattler import Channel, ChannelConfig, Gateway, VirtualPackage, install, solve


async def main(spec: str) -> None:
    """Installs the package that `spec` pins. `CONDA_CHANNEL_ALIAS` names a mirror, as it does to conda."""
    mirror = os.environ.get("CONDA_CHANNEL_ALIAS")
    channel = Channel("conda-forge", ChannelConfig(mirror.rstrip("/") + "/") if mirror else None)
    gateway = Gateway(cache_dir="index")
    records = await solve([channel], [spec], gateway=gateway, virtual_packages=VirtualPackage.detect())
    await install(records, "micromamba", cache_dir="downloads", show_progress=False)


asyncio.run(main(sys.argv[1]))
