"""Rewrite an imported module for one target. Lowering has made it right, and knows no target."""
