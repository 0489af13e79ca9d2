"""Tools for whoever writes a spec. Each is a walk over the argument tree, and patches nothing."""
