"""Run a model or a program in eager without leaving a trace, and compare what they give."""
