"""The layer `calls`: which calls a program takes, and whether it then agrees with its model."""
