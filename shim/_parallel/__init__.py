"""Export a module from `parallelize_module` as the program of one rank."""
