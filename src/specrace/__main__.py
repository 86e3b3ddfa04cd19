"""`python -m specrace`."""

from specrace.entrypoints.cli import main

if __name__ == "__main__":
    main()
