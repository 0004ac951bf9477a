"""`python -m routebook` is the `routebook` command."""

from routebook.cli import main

main()
