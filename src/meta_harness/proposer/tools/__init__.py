"""What a proposer can do in its folder."""
