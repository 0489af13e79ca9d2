"""The table of torch releases, and the runner that tests them all. Not part of the wheel."""
