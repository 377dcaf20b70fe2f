"""How requests and replies are written for each API. Standard library only, since exports carry it."""
