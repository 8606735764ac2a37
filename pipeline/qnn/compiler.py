"""Which compiler a build uses: the SDK's generator if an SDK is named, else the library from PyPI."""

import os
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from pipeline.chips import Chip
from pipeline.errors import BadInput
from pipeline.jobs.workers import Crashed, Workers
from pipeline.qnn.library import HTP, IR, SYSTEM, Library

SDK_VARIABLE = "QNN_SDK_ROOT"
HOST = "x86_64-linux-clang"
GENERATOR = f"bin/{HOST}/qnn-context-binary-generator"
DLC_MODEL, EXTENSIONS = "libQnnModelDlc.so", "libQnnHtpNetRunExtensions.so"


@dataclass(frozen=True)
class Compiler:
    """`build_id` is what its HTP library says of itself. `generator` is None for the embedded compiler."""

    libraries: Path
    generator: Path | None
    build_id: str

    @property
    def kind(self) -> str:
        return "sdk" if self.generator else "embedded"

    def key(self) -> tuple[str, str]:
        """What decides its output, wherever it is installed."""
        return self.kind, self.build_id

    def __str__(self) -> str:
        name = "the SDK's qnn-context-binary-generator" if self.generator else "the embedded compiler"
        return f"{name}, QAIRT {self.build_id}"


def runtime_of(build_id: str) -> str:
    """The oldest runtime that loads this compiler's binaries: "2.47.0" for "v2.47.0.260601114230"."""
    return ".".join(build_id.lstrip("v").split(".")[:3])


def embedded_libraries() -> Path:
    """The folder of Qualcomm's libraries in the onnxruntime-qnn wheel."""
    try:
        return Path(str(distribution("onnxruntime-qnn").locate_file("onnxruntime_qnn")))
    except PackageNotFoundError:
        raise BadInput(
            f"There is no compiler. Set {SDK_VARIABLE} to a QAIRT SDK, or install npupack "
            "with the [build] extra."
        ) from None


def find_compiler(sdk: Path | None = None) -> Compiler:
    """The SDK at `sdk` or at QNN_SDK_ROOT, or, only when neither is given, the embedded compiler."""
    if sdk is None and os.environ.get(SDK_VARIABLE):
        sdk = Path(os.environ[SDK_VARIABLE])
    libraries, generator = _sdk_files(sdk.expanduser().absolute()) if sdk else (embedded_libraries(), None)
    try:
        build_id = Workers().run(f"Loading the libraries in {libraries}", _probe, libraries, bool(generator))
    except Crashed as error:
        raise BadInput(f"{error}\nInstall these libraries again.") from None
    return Compiler(libraries, generator, build_id)


def _sdk_files(sdk: Path) -> tuple[Path, Path]:
    libraries, generator = sdk / "lib" / HOST, sdk / GENERATOR
    way_out = (
        f"Point --sdk or {SDK_VARIABLE} at an unpacked QAIRT SDK, or unset both for the embedded compiler."
    )
    if not sdk.is_dir():
        raise BadInput(f"The SDK folder {sdk} does not exist. {way_out}")
    needed = [generator, *(libraries / name for name in (HTP, IR, SYSTEM, DLC_MODEL, EXTENSIONS))]
    if missing := [str(path.relative_to(sdk)) for path in needed if not path.is_file()]:
        raise BadInput(f"The SDK in {sdk} lacks {', '.join(missing)}. {way_out}")
    if not os.access(generator, os.X_OK):
        raise BadInput(f"{generator} is not executable. Run `chmod +x` on it.")
    return libraries, generator


def _probe(libraries: Path, writes_dlc: bool) -> str:
    Library(libraries / SYSTEM)
    backends = [Library(libraries / name) for name in ((HTP, IR) if writes_dlc else (HTP,))]
    if len({backend.layout() for backend in backends}) > 1:
        raise BadInput(f"{libraries} mixes the libraries of two QAIRT releases. Unpack the SDK again.")
    return backends[0].build_id()


OPTIMIZATION = 3
HVX_THREADS = 4
FUSION = "advanced_activation_fusion"


@dataclass(frozen=True)
class Target:
    """The chip, and whether the graphs of a binary store their weights once.

    `fuse_activations` is the compiler's own default, under which SiLU is off by up to 18% for negative
    gates. No build asks for it, but the first packs were compiled with it.
    """

    chip: Chip
    share_weights: bool
    fuse_activations: bool = False

    def __str__(self) -> str:
        return self.chip.name

    @property
    def options(self) -> dict[str, int | bool]:
        """As a manifest records them."""
        return {
            "optimization": OPTIMIZATION,
            "vtcm_mb": self.chip.vtcm_mb,
            "hvx_threads": HVX_THREADS,
            FUSION: self.fuse_activations,
        }
