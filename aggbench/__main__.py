"""`python -m aggbench`."""

from aggbench_cli import main

if __name__ == "__main__":
    main(prog_name="aggbench")
