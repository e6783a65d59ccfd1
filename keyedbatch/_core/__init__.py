"""The dict, its invariant, and the engines that every operation runs on."""
