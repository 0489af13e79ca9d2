"""Read a spec against the argument tree, and write the one that torch takes."""
