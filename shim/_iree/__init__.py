"""The way from a program to code that IREE has compiled."""
