"""`python -m specrace`."""

from specrace.cli import main

if __name__ == "__main__":
    main()
