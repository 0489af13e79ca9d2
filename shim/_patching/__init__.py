"""What a patch is, and how one is applied, undone and reported. Knows nothing of export."""
