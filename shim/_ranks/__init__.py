"""The layer `ranks`: the export of one rank of a sharded model, and `link`."""
