"""Rewrite what reaches turbine's importer, so that IREE gets it right."""
