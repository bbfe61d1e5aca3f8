"""`python -m lipsense`, which is also how `torchrun` starts it."""

from lipsense.cli import main

main()
