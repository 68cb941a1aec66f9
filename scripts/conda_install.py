"""conda_install.py FOLDER SPEC...: makes FOLDER an environment with those packages of conda-forge.

As in conda, CONDA_SUBDIR=linux-aarch64 asks for the packages of another processor.
"""

import asyncio
import os
import sys

import rattler


async def install(folder: str, specs: list[str]) -> None:
    foreign = os.environ.get("CONDA_SUBDIR")
    platform = rattler.Platform(foreign) if foreign else rattler.Platform.current()
    # A foreign processor's packages must not be chosen by this one's features.
    machine = [
        package
        for package in map(rattler.VirtualPackage.into_generic, rattler.VirtualPackage.detect())
        if not (foreign and package.name.normalized == "__archspec")
    ]
    records = await rattler.solve(
        ["conda-forge"], specs, platforms=[platform, rattler.Platform("noarch")], virtual_packages=machine
    )
    await rattler.install(records, target_prefix=folder, platform=platform, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1], sys.argv[2:]))
    # The library's threads can crash an interpreter that is shutting down.
    os._exit(0)
