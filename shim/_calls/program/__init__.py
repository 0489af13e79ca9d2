"""The record that stays with a program, and the check of every way to call it."""
