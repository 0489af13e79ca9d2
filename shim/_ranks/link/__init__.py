"""Link the programs of all ranks into one that is called like the whole model."""
