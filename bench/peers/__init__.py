"""Drivers for the peers. They run in an environment of their own, which `uv` makes and keeps."""

PACKAGES = [
    "dbos==3.9.0",
    "jamjet==0.6.0",
    "semantic-router==0.1.7",
    "aiohttp",
    "huggingface-hub",
    "onnxruntime",
    "tokenizers<1",
    "uvloop",
]


def command(driver, *arguments):
    wanted = [word for package in PACKAGES for word in ("--with", package)]
    python = ["uv", "run", "--quiet", "--isolated", "--no-project", *wanted, "python"]
    return [*python, "-m", f"bench.peers.{driver}", *map(str, arguments)]
