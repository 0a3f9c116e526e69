"""`python -m cfx_dist`: the `cfx` command, for a checkout that is not installed."""

from cfx_dist.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
