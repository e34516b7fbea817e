"""The libraries that workers use as they are, and how to tell which library something is from.

Every other package gets its variables copied, and its compiled code makes workers take turns.
"""

import builtins
import os
import sys
import sysconfig
import types
from functools import cache
from typing import Any

from .kinds import instance_dict

# Their compiled code is thread-safe, and their variables hold nothing that a sample depends on.
# A row is a library with the packages that come with it. Each has a stress test.
THREAD_SAFE = (
    ("numpy",),
    ("torch", "sympy", "typing_extensions"),
    ("torchvision",),
    ("PIL",),
    ("cv2",),
    ("scipy",),
    ("sklearn",),
    ("skimage",),
    ("pandas", "dateutil", "pytz"),
    ("pyarrow",),
    ("h5py",),
    ("lmdb",),
    ("av",),
    ("soundfile",),
    ("pycocotools",),
    ("safetensors",),
    ("tokenizers",),
    ("sentencepiece",),
    ("transformers", "huggingface_hub"),
    ("datasets",),
    ("timm",),
    ("albumentations", "albucore", "simsimd", "stringzilla"),
    ("torch_geometric",),
    ("pydantic", "pydantic_core"),
    ("regex",),
    ("yaml",),
    ("orjson",),
    ("msgpack",),
    ("zstandard",),
    ("xxhash",),
    ("psutil",),
    ("threadpoolctl",),
    ("tqdm",),
    ("filelock",),
    ("fsspec",),
    ("s3fs", "aiobotocore"),
    ("botocore", "boto3", "s3transfer"),
    ("google", "google_crc32c", "gcsfs"),
    ("azure", "adlfs"),
    ("requests", "urllib3", "charset_normalizer"),
    ("aiohttp", "multidict", "yarl"),
    ("httpx", "httpcore"),
)

# What runs the program, and not a sample. A dataset reaches it through a data module or a logger.
_MACHINERY = (
    *("accelerate", "lightning", "lightning_fabric", "opacus", "pytorch_lightning", "wandb"),
    *("IPython", "ipykernel", "_pytest", "coverage", "debugpy", "hypothesis", "pytest"),
)

# Objects of these classes and their subclasses are immutable, or are handles that several threads
# may use. Any that has a position is excepted.
_SHARED_WITH_SUBCLASSES = (
    *("_abc", "abc.ABCMeta", "datetime", "decimal.Decimal", "fractions", "pathlib", "re", "uuid"),
    *("zoneinfo", "_struct", "asyncio", "_asyncio", "logging"),
    *("_contextvars", "multiprocessing", "_multiprocessing", "ssl.SSLContext", "subprocess"),
    *("numpy.dtype", "numpy.generic", "pandas.Index", "pandas.core.indexes", "pandas._libs.tslibs"),
    *("pyarrow", "h5py", "lmdb", "regex", "_regex", "pydantic_core", "tqdm", "filelock", "psutil"),
    "sentencepiece",
    *("fsspec", "botocore", "boto3", "s3transfer", "google.cloud", "google.auth", "azure"),
    *("requests.sessions", "urllib3", "aiohttp", "httpx", "httpcore"),
    "torch.utils.data.dataloader._BaseDataLoaderIter",
)
# The same, but a subclass from elsewhere, such as a program's data module, is copied.
_SHARED = (
    *_MACHINERY,
    *("posix.DirEntry", "nt.DirEntry", "random.SystemRandom", "sqlite3.Row", "_csv.writer"),
    *("torch.finfo", "torch.iinfo"),
    *("os", "typing", "typing_extensions", "types.GenericAlias", "types.UnionType", "weakref"),
    *("builtins.Environment", "builtins.Transaction", "builtins._Database"),  # LMDB's
    *("torch.device", "torch.dtype", "torch.layout", "torch.memory_format", "torch.Size"),
    *("torch._C", "torch._dynamo", "torch._ops", "torch.cuda", "torch.distributed", "torch.jit"),
    *("torch.optim", "torch.storage", "torch.utils.tensorboard", "transformers.trainer"),
    *("threadloader.cache", "threadloader.engine", "threadloader.order"),
    *("threadloader.isolation", "threadloader.patching"),
)

_LISTED = frozenset({"threadloader", *_MACHINERY, *(name for row in THREAD_SAFE for name in row)})
_STANDARD_FOLDERS = tuple({sysconfig.get_path("stdlib"), os.path.dirname(os.__file__)})

declared: set[str] = set()  # by `shared`
_homes: dict[int, tuple[Any, str]] = {}


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def is_listed(module: Any) -> bool:
    """Whether the module of this name is the standard library's, or a listed library's."""
    package = str(module).partition(".")[0]
    is_known = package in _LISTED or package in sys.stdlib_module_names
    return is_known and _is_genuine(package, id(sys.modules.get(package)))


def is_exempt(module: Any) -> bool:
    """Whether it is listed, or the program has declared it as shared."""
    return is_listed(module) or any(f"{module}.".startswith(f"{name}.") for name in declared)


@cache
def _is_genuine(package: str, identity: int) -> bool:
    """False for a module of the program's that has a library's name, as `datasets` often does."""
    names = instance_dict(sys.modules.get(package))
    file = names.get("__file__")
    if not isinstance(file, str):
        return package != "datasets"
    if package in sys.stdlib_module_names:
        return not is_installed(file) and (file.startswith(_STANDARD_FOLDERS) or file[-3:] != ".py")
    return "__version__" in names or (is_installed(file) and package != "datasets")


def has_shared_objects(kind: type) -> bool:
    def is_among(each: type, prefixes: tuple[str, ...]) -> bool:
        name = f"{each.__module__}.{each.__qualname__}."
        return name.startswith(tuple(f"{x}." for x in prefixes)) and is_exempt(each.__module__)

    if hasattr(kind, "__next__") and not hasattr(kind, "_next_data") or hasattr(kind, "seek"):
        return kind.__module__.startswith(("ipykernel", "_pytest"))  # their standard streams
    inherits = any(is_among(each, _SHARED_WITH_SUBCLASSES) for each in kind.__mro__)
    return inherits or is_among(kind, _SHARED)


def home_of(function: Any) -> str:
    """The name of the module that a compiled function or class is from."""
    owner = getattr(function, "__self__", None)
    name = owner.__name__ if isinstance(owner, types.ModuleType) else None
    name = getattr(function, "__module__", None) or name
    if name in sys.modules and name != "builtins":
        return str(name)
    if vars(builtins).get(getattr(function, "__name__", "")) is function:
        return "builtins"
    if id(function) not in _homes:  # some say nothing, or claim to be built in
        own, modules = getattr(function, "__name__", ""), list(sys.modules.items())
        homes = [key for key, module in modules if instance_dict(module).get(own) is function]
        home = next(filter(is_exempt, homes), None) or next(reversed(homes), name or "builtins")
        _homes[id(function)] = function, str(home)
    return _homes[id(function)][1]
