"""Check all that torch would run, import or evaluate of a file, before torch sees it."""
