"""`routebook completion`."""

from typing import Literal

from routebook.cli import build_app


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a script that completes commands and options when you press Tab.

    Save it where your shell looks for completions, such as:

    routebook completion bash > ~/.local/share/bash-completion/completions/routebook

    Parameters
    ----------
    shell
        The shell to write the script for.
    """
    print(build_app().generate_completion(shell=shell))
