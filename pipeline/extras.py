"""Tell a user who has the base install, or another platform, what a building command needs."""

import platform
from importlib.util import find_spec

from pipeline.errors import BadInput

MODULES = {
    "build": (
        "numpy",
        "flatbuffers",
        "psutil",
        "torch",
        "transformers",
        "llmexport",
        "MNN",
    ),
    "cluster": ("distributed",),
}
OLDEST_GLIBC = (2, 35)


def require_extra(extra: str = "build") -> None:
    """Call before importing anything that the extra brings."""
    library, version = platform.libc_ver()
    system = f"{platform.system()} on {platform.machine()}"
    too_old = library == "glibc" and tuple(map(int, version.split(".")[:2])) < OLDEST_GLIBC
    if system != "Linux on x86_64" or library != "glibc" or too_old:
        found = f"{system} {library} {version}".rstrip()
        raise BadInput(
            f"This command needs Linux on x86_64 with glibc 2.35 or newer, as Qualcomm's compiler does; this "
            f"is {found}. Use the Dockerfile, or another machine. The release commands work here."
        )
    if missing := [name for name in (*MODULES["build"], *MODULES[extra]) if find_spec(name) is None]:
        raise BadInput(
            f"This command needs the [{extra}] extra ({missing[0]} is not installed). Install npupack again "
            f"from where you got it, with the extra: in a checkout, pip install '.[{extra}]'."
        )
