"""Rewrite what reaches turbine's importer, so that IREE gets it right."""

# Importing turbine applies patches from this package, which must not be half loaded by then.
import iree.turbine.aot  # noqa: F401
