"""`python -m rollmill`."""

from rollmill.cli import main

if __name__ == "__main__":
    main()
