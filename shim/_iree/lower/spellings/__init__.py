"""Our own decompositions, for operators that IREE does not get right and torch cannot help with."""
