"""`python -m onedpy` is the `onedpy` command."""

from onedpy.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
