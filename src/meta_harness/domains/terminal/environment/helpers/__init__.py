"""Programs that run in helper containers, each passed whole to `python3 -c`. Standard library only."""
